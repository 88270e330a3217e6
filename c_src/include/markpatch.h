/* markpatch: tracepoints, called markers, that cost almost nothing until they are switched on.
 *
 *   MARK(name, "format", args...);                 calls a probe when it is on
 *   MARK_INLINE(name, probe, "format", args...);   like MARK, but can also run probe("format", args...)
 *   MARK_SCOPE(name, "format", args...);           hits name_begin here, and name_end on leaving the block
 *   if (MARK_IF(name)) ...                         a flag: false until it is switched on, which tracing never does
 *
 * The name is an identifier and the format a string literal. The arguments are evaluated
 * only while the marker is on. There is nothing to link. These options go before the #include:
 *
 *   MARK_SLOTS         sites jump through a pointer, for systems that forbid writing to code
 *   MARK_USDT          each site is also the USDT probe mark:NAME
 *   MARK_FREESTANDING  markers need no C library and have no built-in probe; implied in the Linux kernel
 *   MARK_PLAIN_CALLS   markers make ordinary calls, so that a probe can throw
 *   MARK_DISABLE       markers compile to nothing, and flags to false; formats are still checked
 *
 * SPDX-License-Identifier: MIT
 */
#ifndef MARKPATCH_H
#define MARKPATCH_H

#if defined(__KERNEL__) && !defined(MARK_FREESTANDING)
#define MARK_FREESTANDING
#endif

#if !defined(MARK_DISABLE) && defined(__GNUC__) && defined(__ELF__) && __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__ && \
    (defined(__linux__) || defined(MARK_FREESTANDING))
#include "markpatch/arch.h"
#endif

#if !defined(MARK_DISABLE) && defined(MARK__ARCH_HEADER)
#define MARK_ENABLED 1
#else
#define MARK_ENABLED 0
#endif

#include "markpatch/checking.h"

#if MARK_ENABLED

#define MARK__QUOTE(...) #__VA_ARGS__
#define MARK__TEXT(...) MARK__QUOTE(__VA_ARGS__)

#include "markpatch/abi.h"
#include "markpatch/module.h"
#include "markpatch/site.h"
#include "markpatch/scope.h"
#include "markpatch/flags.h"

/* The name is quoted here, before a macro of the same name could replace it. */
#define MARK(name, ...) MARK__CHECKED_SITE(#name, 0, ~, __VA_ARGS__)
#define MARK_INLINE(name, probe, ...) MARK__CHECKED_SITE(#name, 1, probe, __VA_ARGS__)
#define MARK_SCOPE(name, ...) \
    MARK__CHECKED_SITE(#name "_begin", 0, ~, __VA_ARGS__); MARK__AT_END(#name "_end", MARK__UNIQUE)
#define MARK_IF(name) MARK__IS_ON(#name)

#else

#define MARK(name, ...) do { MARK__CHECK_FORMAT(__VA_ARGS__) } while (0)
#define MARK_INLINE(name, probe, ...) \
    do { MARK__CHECK_FORMAT(__VA_ARGS__) if (0) { probe(__VA_ARGS__); } } while (0)
#define MARK_SCOPE(name, ...) do { MARK__CHECK_FORMAT(__VA_ARGS__) } while (0)
#ifdef __cplusplus
#define MARK_IF(name) (false)
#else
#define MARK_IF(name) (0)
#endif

#endif

#endif
