/* A CUDA runtime that launches nothing, and remembers the device that each launch would run on. */
int current_device = 0, launch_device = -1;

int _cudaGetDevice(int *device) { *device = current_device; return 0; }
int _cudaSetDevice(int device) { current_device = device; return 0; }
int _cudaLaunchKernelEx(void) { launch_device = current_device; return 0; }

int cuda_dialect_init_library_once(void) { return 0; }
int cuda_dialect_unload_library_once(void) { return 0; }
int _cuKernelGetAttribute(void) { return 0; }
int _cudaDeviceGetAttribute(void) { return 0; }
int _cudaFuncSetAttribute(void) { return 0; }
int _cudaKernelSetAttributeForDevice(void) { return 0; }
int _cudaLibraryGetKernel(void) { return 0; }
int _cudaLibraryLoadData(void) { return 0; }
int CuteDSLRT_TVMFFISetRaisedCudaError(void) { return 0; }
