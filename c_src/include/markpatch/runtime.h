/* Attaches probes to the markers of the running program (docs/runtime.md). Link with -lmarkpatch.
 *
 * SPDX-License-Identifier: MIT
 */
#ifndef MARKPATCH_RUNTIME_H
#define MARKPATCH_RUNTIME_H

#include <stdarg.h>

#ifdef __cplusplus
extern "C" {
#endif

/* A probe. It runs in the thread that hit the marker, and must return. */
typedef void mark_probe(void *data, const char *name, const char *format, va_list args);

/* Attaches a probe to the marker with this name. A format other than NULL must equal the marker's.
 *
 * Returns the number of sites that now call the probe, or -errno with nothing changed. Zero means that the marker is
 * not loaded yet, and the probe will be attached when it is.
 */
__attribute__((__visibility__("default"))) int
mark_attach(const char *name, const char *format, mark_probe *probe, void *data);

/* Detaches a probe, and waits until no thread is in it or can still enter it. Returns 0 or -errno. */
__attribute__((__visibility__("default"))) int
mark_detach(const char *name, mark_probe *probe, void *data);

#ifdef __cplusplus
}
#endif

#endif
