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

/* Runs in the thread that hit the marker, and must return. */
typedef void mark_probe(void *data, const char *name, const char *format, va_list args);

/* Returns the number of sites now calling the probe, or -errno with nothing changed. Zero means that
 * the marker is not loaded yet; the probe is attached when it is. A format other than NULL must
 * equal the marker's. */
__attribute__((__visibility__("default"))) int
mark_attach(const char *name, const char *format, mark_probe *probe, void *data);

/* Returns 0, once no thread is in that probe or can still enter it, or -errno. */
__attribute__((__visibility__("default"))) int
mark_detach(const char *name, mark_probe *probe, void *data);

#ifdef __cplusplus
}
#endif

#endif
