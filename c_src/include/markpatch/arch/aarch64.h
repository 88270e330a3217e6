/* AArch64. Internal. */
#ifndef MARKPATCH_ARCH_AARCH64_H
#define MARKPATCH_ARCH_AARCH64_H

#define MARK__NOP_SITE "21: nop\n2:\n"
#define MARK__NOP_KIND MARKPATCH_NOP
#define MARK__NOP_DETAIL "0"
#define MARK__SLOT_JUMP "adrp x16, 7f\nldr x16, [x16, :lo12:7f]\n8: br x16\n9:\n"
#define MARK__SLOT_SCRATCH "x16"
#define MARK__JUMP "b"
#define MARK__ADDRESS(symbol) "adrp %0, " symbol "\nadd %0, %0, :lo12:" symbol "\n"
/* Pairs with the barrier that whoever switches a site on puts before that store. */
#define MARK__ACQUIRE "dmb ishld\n"
#define MARK__WRITE 64

#ifdef __ARM_FEATURE_BTI_DEFAULT
#define MARK__PAD "hint #36\n" /* bti j */
#endif

#ifdef MARKPATCH_INTERNALS

#define MACHINE_CLOCKSOURCE "arch_sys_counter\n"
#define MACHINE_MMAP 222
#define MACHINE_MUNMAP 215
#define MACHINE_SIGPROCMASK 135
#define MACHINE_INTEGER_ARGUMENTS 8
#define MACHINE_FLOAT_ARGUMENTS 8
#define MACHINE_WIDE_ALIGNMENT 1

/* BTI */
#define MACHINE_GUARD_PROPERTY 0xc0000000
#define MACHINE_GUARD_HWCAP2 (1 << 17)
#define MACHINE_GUARD_PROTECTION 0x10

#ifndef __ASSEMBLER__

static inline uint64_t machine_ticks(void)
{
    uint64_t ticks;

    __asm__ volatile("mrs %0, cntvct_el0" : "=r"(ticks));
    return ticks;
}

static inline bool machine_site_forms(uintptr_t code, unsigned width, uintptr_t target, struct site_forms *forms)
{
    *forms = (struct site_forms){code, 4, 0xd503201f, with_distance(0x14000000, 26, (intptr_t)(target - code) / 4)};
    return width == 4 && code % 4 == 0;
}

/* Every processor has the same registers. */
static inline unsigned machine_vector_state(void)
{
    return 512;
}

static inline uintptr_t machine_thread_pointer(void)
{
    uintptr_t pointer;

    __asm__("mrs %0, tpidr_el0" : "=r"(pointer));
    return pointer;
}

static inline bool machine_has_thread_pointer(void)
{
    return true;
}

static inline uintptr_t machine_va_list(uint64_t room[4], void *arguments)
{
    room[0] = (uintptr_t)arguments;
    room[3] = 0; /* the registers are used up */
    return (uintptr_t)room;
}

#endif

#endif
#endif
