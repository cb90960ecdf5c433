#include "arrays.h"

#include <string.h>

bool hold_array(Held **held, PyObject *array, Element element, int access, Span *span) {
    static const char *const formats[] = {"B", "f", "i"}, *const names[] = {"uint8", "float32",
                                                                            "int32"};
    *span = (Span){NULL, 0};
    if (array == Py_None && access & OPTIONAL) return true;
    Held *entry = PyMem_Malloc(sizeof(Held));
    if (!entry) return PyErr_NoMemory();
    int flags = PyBUF_C_CONTIGUOUS | PyBUF_FORMAT | (access & WRITE ? PyBUF_WRITABLE : 0);
    if (PyObject_GetBuffer(array, &entry->view, flags) < 0) {
        PyMem_Free(entry);
        return false;
    }
    entry->next = *held;
    *held = entry;
    const Py_buffer *view = &entry->view;
    if (strcmp(view->format ? view->format : "B", formats[element]) || (uintptr_t)view->buf % 4) {
        PyErr_Format(PyExc_TypeError, "expected an aligned array of %s", names[element]);
        return false;
    }
    *span = (Span){view->buf, (size_t)view->len};
    return true;
}

void release_arrays(Held **held) {
    while (*held) {
        Held *entry = *held;
        *held = entry->next;
        PyBuffer_Release(&entry->view);
        PyMem_Free(entry);
    }
}
