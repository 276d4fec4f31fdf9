"""These modules read facts from Dynamo's graph, and know nothing about norms."""
