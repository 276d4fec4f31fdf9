/* It is linked with each kernel's launcher. A kernel's handle is its name. */
#include <string.h>

int emulator_launch(void *config, char *name, void **arguments);

int _cudaLaunchKernelEx(void *config, char *name, void **arguments) {
    return emulator_launch(config, name, arguments);
}
int _cudaLibraryGetKernel(char **kernel, void *library, char *name) { return !(*kernel = strdup(name)); }
int cuda_dialect_init_library_once(void *state, int (*init)(void *), int (*load)(void *, int)) {
    static int calls;
    void *library, *place = &library;
    return !calls++ && (init(&place) || load(&place, 0));
}
int _cudaGetDevice(int *device) { *device = 0; return 0; }
int _cuKernelGetAttribute(int *value) { *value = 0; return 0; }
int _cudaDeviceGetAttribute(int *value) { *value = 1 << 20; return 0; }

int cuda_dialect_unload_library_once(void) { return 0; }
int _cudaSetDevice(void) { return 0; }
int _cudaFuncSetAttribute(void) { return 0; }
int _cudaKernelSetAttributeForDevice(void) { return 0; }
int _cudaLibraryLoadData(void) { return 0; }
int CuteDSLRT_TVMFFISetRaisedCudaError(void) { return 0; }
