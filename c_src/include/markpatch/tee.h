/* The tee passes one call's arguments to both the hook and a probe, whatever their types. Internal.
 *
 * The call path calls the tee instead of the probe, and passes a struct markpatch_tee instead of the format. The
 * tee's assembly saves the argument registers, lets the hook read them as a va_list, restores them, and jumps to the
 * probe.
 */
#ifndef MARKPATCH_TEE_H
#define MARKPATCH_TEE_H

#pragma GCC system_header /* the conversions in here are not the user's */

#ifdef __KERNEL__

#define MARK__INSERT_TEE(call, first) {} /* nothing sets a hook in the kernel */

#else

struct markpatch_tee {
    struct markpatch_marker *mark__marker;
    const char *mark__format;
    markpatch_call *mark__call;
};

__asm__(MARK__TEE);
__attribute__((__visibility__("hidden"))) markpatch_call __markpatch1_tee;

/* Calls the hook, puts the format back as the first argument, and returns the probe. */
MARK__FUNCTION markpatch_call *__markpatch1_feed_hook(const void **mark__first, __builtin_va_list mark__args)
{
    const struct markpatch_tee *mark__tee = (const struct markpatch_tee *)*mark__first;
    /* Pairs with the store in MARK__INSERT_TEE, which another thread may have made last. */
    markpatch_call *mark__call = __atomic_load_n(&mark__tee->mark__call, __ATOMIC_ACQUIRE);
    struct markpatch_marker *mark__marker = __atomic_load_n(&mark__tee->mark__marker, __ATOMIC_RELAXED);
    const char *mark__format = __atomic_load_n(&mark__tee->mark__format, __ATOMIC_RELAXED);
    /* Pairs with the release store of hook, which follows hook_data. */
    markpatch_hook *mark__hook = __atomic_load_n(&mark__marker->hook, __ATOMIC_ACQUIRE);

    if (mark__hook)
        mark__hook(mark__marker, mark__format, mark__args);
    *mark__first = mark__format;
    return mark__call;
}

/* Redirects a call through the tee: sets `call` to the tee, and `first`, the format, to the tee's structure.
 *
 * Each site has a static structure, because a local one would give the marked function a stack protector. Every
 * thread fills it with the same values. The line number keeps the compiler from merging the structures of two sites.
 */
#define MARK__INSERT_TEE(call, first)                                                                \
    {                                                                                                \
        struct markpatch_tee *mark__tee;                                                             \
        __asm__ __volatile__ __inline(                                                               \
            ".pushsection .bss.markpatch,\"aw?\",%%nobits\n.balign 8\n"                              \
            "5: .zero 3 * " MARK__POINTER_SIZE " + 0 * " MARK__TEXT(__LINE__) "\n.popsection\n" MARK__ADDRESS("5b") \
            : MARK__ADDRESS_REGISTER(mark__tee));                                                    \
        __atomic_store_n(&mark__tee->mark__marker, mark__marker, __ATOMIC_RELAXED);                  \
        __atomic_store_n(&mark__tee->mark__format, first, __ATOMIC_RELAXED);                         \
        __atomic_store_n(&mark__tee->mark__call, call, __ATOMIC_RELEASE);                            \
        first = (const char *)mark__tee;                                                             \
        call = __markpatch1_tee;                                                                     \
    }

#endif

#endif
