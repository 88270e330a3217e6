/* What a process's seccomp filters may forbid markpatch's code to do. The tracing agent keeps a word with a bit for
 * each of these, and the tool reads that word. */
#ifndef MARKPATCH_FORBIDDEN_H
#define MARKPATCH_FORBIDDEN_H

/* The system calls that we make, or that stopping a thread leads to. */
#define EACH_FILTERED_CALL(DO)                                                                                      \
    DO(SIGPROCMASK) DO(FUTEX) DO(GETTID) DO(GETPID) DO(READLINKAT) DO(CLOCK_GETTIME) DO(MMAP) DO(MUNMAP) DO(MREMAP) \
    DO(MUNLOCK) DO(MADVISE) DO(PRLIMIT) DO(SOCKET) DO(BIND) DO(RECVMSG) DO(CLOSE) DO(RESTART_SYSCALL)               \
    DO(MEMFD_CREATE) DO(FLOCK) DO(READ) DO(OPENAT) DO(MLOCK2) DO(MLOCKALL) DO(SCHED_YIELD)

#define FILTERED_INDEX(name) FILTERED_##name,
enum {
    EACH_FILTERED_CALL(FILTERED_INDEX)
    FILTERED_OTHERS,  /* any other call, which is forbidden as soon as there is a filter */
    FILTERED_COUNTER, /* reading the processor's counter, which strict mode and PR_SET_TSC turn into a crash */
    FILTERED_COUNT,
};

#define FORBIDDEN(name) (1u << FILTERED_##name)
#define FORBIDDEN_ALL_CALLS (FORBIDDEN(COUNTER) - 1)

#endif
