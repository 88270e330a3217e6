/* System calls that only the resident makes or looks out for. */
#ifndef MACHINE_FLOCK
#if defined __x86_64__
enum { MACHINE_FLOCK = 73, MACHINE_EXECVE = 59, MACHINE_EXECVEAT = 322 };
#elif defined __i386__
enum { MACHINE_FLOCK = 143, MACHINE_EXECVE = 11, MACHINE_EXECVEAT = 358 };
#elif defined __aarch64__
enum { MACHINE_FLOCK = 32, MACHINE_EXECVE = 221, MACHINE_EXECVEAT = 281 };
#else
enum { MACHINE_FLOCK = 143, MACHINE_EXECVE = 11, MACHINE_EXECVEAT = 387 };
#endif
#endif
