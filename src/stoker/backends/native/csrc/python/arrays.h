/* Python's arrays as spans, checked for type and alignment, and held until they are released. */
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "../runtime/plan.h"

typedef enum { BYTES, FLOATS, INTS } Element;
enum { READ = 0, WRITE = 1, OPTIONAL = 2 };

/* While an array is held, its owner cannot resize or free its memory. */
typedef struct Held {
    Py_buffer view;
    struct Held *next;
} Held;

/* False, with an exception set, unless it is a contiguous array of that element. */
bool hold_array(Held **held, PyObject *array, Element element, int access, Span *span);
void release_arrays(Held **held);

/* NULL, with an exception set, if this CPU cannot run that instruction set. */
const Kernels *find_kernels(const char *name);

/* None if there is no problem; otherwise NULL, with the exception that fits it. */
PyObject *none_or_raise(const char *problem);

extern PyType_Spec plan_spec;
