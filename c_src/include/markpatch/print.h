/* The built-in probe of a marker. Internal.
 *
 * It takes no lock, calls no allocator and is not a cancellation point, so it cannot cause a deadlock. Each line is
 * one write, so lines do not mix. The C library's functions are declared under markpatch's own names, to avoid
 * including its headers.
 */
#ifndef MARKPATCH_PRINT_H
#define MARKPATCH_PRINT_H

#include "escape.h"

#pragma GCC system_header /* the conversions in here are not the user's */

extern int *markpatch_errno(void) __asm__("__errno_location");
extern long markpatch_syscall(long, ...) __asm__("syscall");
extern void *markpatch_mmap(void *, __SIZE_TYPE__, int, int, int, long) __asm__("mmap");
extern int markpatch_munmap(void *, __SIZE_TYPE__) __asm__("munmap");

/* Converts the result of syscall() to the kernel's convention, in which a failure is -errno. */
MARKPATCH_INLINE long markpatch_result(long mark__result)
{
    return mark__result == -1 ? -*markpatch_errno() : mark__result;
}

#define MARK__SYSTEM(number, a, b, c, d, e) \
    markpatch_result(markpatch_syscall(number, (long)(a), (long)(b), (long)(c), (long)(d), (long)(e)))
#include "stderr.h"

MARK__SHARED struct markpatch_stderr __markpatch1_stderr = {0, 0, 0};

MARK__FUNCTION void __markpatch1_remember_stderr(void)
{
    int mark__saved = *markpatch_errno();

    markpatch_remember_stderr(&__markpatch1_stderr);
    *markpatch_errno() = mark__saved;
}

MARK__FUNCTION int __markpatch1_write(struct markpatch_stderr *mark__state, unsigned mark__type, const char *mark__text,
                                      __SIZE_TYPE__ mark__size, int mark__has_begun)
{
    return markpatch_write_all(mark__state, mark__type, mark__text, mark__size, mark__has_begun);
}

/* Prepares to print a line. Returns the file type of standard error, or 0 if the line must not be written. */
MARK__FUNCTION unsigned __markpatch1_begin_line(void)
{
    unsigned mark__type = markpatch_stderr_type(&__markpatch1_stderr);

    return mark__type && markpatch_report_drops(&__markpatch1_stderr, mark__type, __markpatch1_write) ? mark__type : 0;
}

/* Escapes a text into `out`, and returns the escaped size. If `out` is null, it only counts. `out` may overlap the
 * text, if the escaped text ends no later than the original. */
MARK__FUNCTION __SIZE_TYPE__ __markpatch1_escape(char *mark__out, const char *mark__text, __SIZE_TYPE__ mark__left)
{
    struct markpatch_shown mark__shown;
    __SIZE_TYPE__ mark__size = 0;

    for (; mark__left; mark__text += mark__shown.mark__taken, mark__left -= mark__shown.mark__taken) {
        markpatch_escape(mark__text, mark__left, &mark__shown);
        if (mark__out)
            __builtin_memcpy(mark__out + mark__size, mark__shown.mark__bytes, mark__shown.mark__size);
        mark__size += mark__shown.mark__size;
    }
    return mark__size;
}

/* Builds a line in a buffer of `room` bytes, and returns its size. A larger result means that the line did not fit,
 * and may be the size before escaping. */
MARKPATCH_INLINE __SIZE_TYPE__ markpatch_format_line(char *mark__line, __SIZE_TYPE__ mark__room, const char *mark__name,
                                                     const char *mark__format, __builtin_va_list mark__args)
{
    __SIZE_TYPE__ mark__prefix = __builtin_strlen(mark__name) + 2, mark__raw, mark__size;
    __SIZE_TYPE__ mark__start = mark__prefix < mark__room ? mark__prefix : mark__room - 1;
    int mark__length =
        __builtin_vsnprintf(mark__line + mark__start, mark__room - mark__start, mark__format, mark__args);

    mark__raw = mark__prefix + (mark__length > 0 ? mark__length : 0);
    if (mark__raw >= mark__room)
        return mark__raw + 1;
    __builtin_memcpy(mark__line, mark__name, mark__prefix - 2);
    __builtin_memcpy(mark__line + mark__prefix - 2, ": ", 2);
    mark__size = __markpatch1_escape(MARKPATCH_NULL, mark__line, mark__raw);
    if (mark__size >= mark__room)
        return mark__size + 1;
    if (mark__size != mark__raw) {
        __builtin_memmove(mark__line + mark__size - mark__raw, mark__line, mark__raw);
        __markpatch1_escape(mark__line, mark__line + mark__size - mark__raw, mark__raw);
    }
    mark__line[mark__size] = '\n';
    return mark__size + 1;
}

/* Prints "NAME: text" on standard error, and preserves errno. A line that is too long for the stack uses mmap. */
MARK__FUNCTION __attribute__((__format__(__printf__, 2, 0))) void
__markpatch1_print_line(const char *mark__name, const char *mark__format, __builtin_va_list mark__args)
{
    enum { mark__read_write = 3, mark__private_anonymous = 0x22 };
    char mark__small[512], *mark__line = mark__small;
    __SIZE_TYPE__ mark__room = sizeof mark__small, mark__size;
    int *mark__error = markpatch_errno(), mark__saved = *mark__error;
    unsigned mark__type = __markpatch1_begin_line();

    while (mark__type) {
        __builtin_va_list mark__copy;

        __builtin_va_copy(mark__copy, mark__args);
        *mark__error = mark__saved; /* for %m */
        mark__size = markpatch_format_line(mark__line, mark__room, mark__name, mark__format, mark__copy);
        __builtin_va_end(mark__copy);
        if (mark__size <= mark__room)
            __markpatch1_write(&__markpatch1_stderr, mark__type, mark__line, mark__size, 0);
        if (mark__line != mark__small)
            markpatch_munmap(mark__line, mark__room);
        if (mark__size <= mark__room)
            break;
        mark__room = (mark__size + MARK__PIPE_BUF - 1) / MARK__PIPE_BUF * MARK__PIPE_BUF;
        mark__line =
            (char *)markpatch_mmap(MARKPATCH_NULL, mark__room, mark__read_write, mark__private_anonymous, -1, 0);
        if ((__INTPTR_TYPE__)mark__line == -1) {
            markpatch_count_drops(&__markpatch1_stderr, 1);
            break;
        }
    }
    *mark__error = mark__saved;
}

#endif
