/* What a module has only where there is a C library: the built-in probe, and a constructor that tells a
 * runtime, if there is one, of the module. Internal.
 *
 * libc is declared under our own names to keep its headers out.
 */
#ifndef MARKPATCH_HOSTED_H
#define MARKPATCH_HOSTED_H

#include "duties.h"

#define MARK__FIRE __markpatch1_fire
#define MARK__BUILD_FLAGS 0
#define MARK__MODULE "__markpatch1_module"

/* Priority 100 runs before the program's own constructors, and after its destructors. */
#define MARK__MODULE_PARTS                                                    \
    MARK__MODULE_SECTION(".init_array.00100", "aw", "init_array")             \
    ".balign " MARK__POINTER_SIZE "\n" MARK__POINTER "__markpatch1_start\n"   \
    ".popsection\n"                                                           \
    MARK__MODULE_SECTION(".fini_array.00100", "aw", "fini_array")             \
    ".balign " MARK__POINTER_SIZE "\n" MARK__POINTER "__markpatch1_finish\n"  \
    ".popsection\n"

extern int *markpatch_errno(void) __asm__("__errno_location");
extern long markpatch_syscall(long, ...) __asm__("syscall");
extern void *markpatch_mmap(void *, __SIZE_TYPE__, int, int, int, long) __asm__("mmap");
extern int markpatch_munmap(void *, __SIZE_TYPE__) __asm__("munmap");

MARK__FUNCTION void __markpatch1_fire(struct markpatch_marker *, const char *, ...);
MARK__FUNCTION __attribute__((__format__(__printf__, 2, 0))) void
__markpatch1_print(const char *, const char *, __builtin_va_list);
MARK__FUNCTION MARKPATCH_UNCHECKED int __markpatch1_find_runtime(struct markpatch_loaded *, __SIZE_TYPE__, void *);
MARK__FUNCTION void __markpatch1_announce(int);
MARK__FUNCTION void __markpatch1_start(void);
MARK__FUNCTION void __markpatch1_finish(void);
extern int __markpatch1_phase;

MARK__SHARED int __markpatch1_phase = MARKPATCH_MAPPED;

/* The built-in probe. It takes no lock, calls no allocator and is no cancellation point,
 * so it cannot add a deadlock; a line is whole because it is one write. */
void __markpatch1_print(const char *mark__name, const char *mark__format, __builtin_va_list mark__args)
{
    enum { interrupted = 4, read_write = 3, private_anonymous = 0x22 };
    char small[512], *line = small;
    __SIZE_TYPE__ prefix = __builtin_strlen(mark__name) + 2, room = sizeof small, size, sent;
    int *error = markpatch_errno(), saved = *error;

    for (;;) {
        __builtin_va_list copy;
        __SIZE_TYPE__ start = prefix < room ? prefix : room - 1;
        int length;

        __builtin_va_copy(copy, mark__args);
        *error = saved; /* for %m */
        length = __builtin_vsnprintf(line + start, room - start, mark__format, copy);
        __builtin_va_end(copy);
        size = prefix + (length > 0 ? MARKPATCH_WIDEN(length) : 0) + 1;
        if (size <= room || line != small)
            break;
        line = MARKPATCH_CAST(char *, markpatch_mmap(MARKPATCH_NULL, size, read_write, private_anonymous, -1, 0));
        if (MARKPATCH_CAST(__INTPTR_TYPE__, line) == -1) {
            *error = saved;
            return;
        }
        room = size;
    }
    if (size > room) /* another thread made a string longer between the two passes */
        size = room;
    __builtin_memcpy(line, mark__name, prefix - 2);
    __builtin_memcpy(line + prefix - 2, ": ", 2);
    line[size - 1] = '\n';
    for (sent = 0; sent < size;) {
        long count = markpatch_syscall(MARK__WRITE, 2L, line + sent, size - sent);

        if (count > 0)
            sent += MARKPATCH_WIDEN(count);
        else if (count == 0 || *error != interrupted)
            break;
    }
    if (line != small)
        markpatch_munmap(line, room);
    *error = saved;
}

/* Hands a hit to the built-in probe if the tool wants that, and to the runtime's probes. */
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wformat-nonliteral"
#pragma GCC diagnostic ignored "-Wmissing-format-attribute"
void __markpatch1_fire(struct markpatch_marker *mark__marker, const char *mark__format, ...)
{
    markpatch_hook *hook = markpatch_hook_of(mark__marker);
    __builtin_va_list args;

    if (markpatch_wants_print(mark__marker, __atomic_load_n(&mark__marker->call, __ATOMIC_RELAXED))) {
        __builtin_va_start(args, mark__format);
        __markpatch1_print(MARKPATCH_FOLLOW(const char *, mark__marker->name), mark__format, args);
        __builtin_va_end(args);
    }
    if (hook) {
        __builtin_va_start(args, mark__format);
        hook(mark__marker, mark__format, args);
        __builtin_va_end(args);
    }
}
#pragma GCC diagnostic pop

int __markpatch1_find_runtime(struct markpatch_loaded *mark__module, __SIZE_TYPE__ mark__size, void *mark__found)
{
    (void)mark__size;
    return markpatch_take_listener(mark__module, mark__found);
}

void __markpatch1_announce(int mark__phase)
{
    markpatch_announce(&__markpatch1_phase, mark__phase, markpatch_each_loaded, __markpatch1_find_runtime);
}

void __markpatch1_start(void)
{
    __markpatch1_announce(MARKPATCH_RUNNING);
}

void __markpatch1_finish(void)
{
    __markpatch1_announce(MARKPATCH_FINISHED);
}

#endif
