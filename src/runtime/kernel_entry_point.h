/* The entry point of a kernel module. setup.py includes it after Cython's output.
 *
 * Cython's own entry point may use the target's instructions, so a direct import on another CPU
 * (by pkgutil.walk_packages, for example) would raise SIGILL. This one uses baseline instructions,
 * so it must not call inline functions such as Py_DECREF, which are compiled for the target.
 */
#ifdef __x86_64__
__attribute__((target("no-avx,no-bmi")))
#endif
PyMODINIT_FUNC FASTNN_ENTRY_POINT(void) {
    PyObject *runtime = PyImport_ImportModule("fastnn._native.runtime");
    if (runtime == NULL) return NULL;
    PyObject *result = PyObject_CallMethod(runtime, "require_cpu_target", "s", FASTNN_TARGET_NAME);
    Py_DecRef(runtime);
    if (result == NULL) return NULL;
    Py_DecRef(result);
    /* A volatile pointer prevents inlining. */
    PyObject *(*volatile initialize_module)(void) = PyInit_kernels;
    return initialize_module();
}
