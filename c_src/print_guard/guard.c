/* The print guard for object files: today's built-in probe, which takes the place of an earlier release's.
 *
 * This is compiled to an object, which markpatch/targets/objects/print_guard.py merges into the user's.
 */
#include "../shared/probe.h"

#define MARK__SHARED static
#define MARK__FUNCTION static
#include <markpatch/arch.h>
#include <markpatch/print.h>

/* This has the parameters of the earlier probe, __markpatch1_print. */
__attribute__((format(printf, 2, 0))) void __markpatch1_print_guard(const char *name, const char *format,
                                                                    __builtin_va_list args)
{
    __asm__ volatile("" : : "r"(GUARD_SIGNATURE)); /* so that a linker keeps the signature with the code */
    __markpatch1_print_line(name, format, args);
}

/* Notes which file standard error is, before the program's own constructors run. */
static void (*start)(void) __attribute__((used, section(".init_array.00100"))) = __markpatch1_remember_stderr;
