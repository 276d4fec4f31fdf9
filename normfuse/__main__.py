from normfuse.tools.cli import main

main()
