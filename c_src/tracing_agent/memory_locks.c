/* Carries out a program's mlockall(MCL_CURRENT) as if our mappings were not there.
 *
 * The kernel would compare the whole address space with RLIMIT_MEMLOCK, and then fill in every ring. So this locks
 * the program's own mappings one by one, as /proc/self/maps lists them. Where the process cannot open that, as in a
 * chroot, it asks the tool for the list.
 */
#include "tracing_agent.h"

enum { CURRENT = 1, FUTURE = 2, ON_FAULT = 4, RANGE_ON_FAULT = 1 };
enum { CURRENT_DIRECTORY = -100, READ_AND_CLOSE_ON_EXEC = 02000000, LOCKED_AND_UNRESERVED = 0x6000 };

#define CALLS_FOR_LOCKING \
    (FORBIDDEN(MLOCK2) | FORBIDDEN(MLOCKALL) | FORBIDDEN(PRLIMIT) | FORBIDDEN(MMAP) | FORBIDDEN(MUNMAP))

/* Reads a list of mappings, a byte at a time. */
struct maps_reader {
    long descriptor, used, filled;
    const char *text; /* This is the tool's list, which is read if there is no descriptor. */
    char bytes[256];
};

/* One pass over the program's own mappings, which adds up their sizes and may lock them. */
struct pass {
    bool locks;
    int range_flags;
    size_t total;
};

/* Returns the next byte of the list, or -1 at its end. */
static int next_byte(struct maps_reader *reader)
{
    if (reader->descriptor < 0)
        return *reader->text ? *reader->text++ : -1;
    if (reader->used == reader->filled) {
        reader->used = 0;
        reader->filled = SYSTEM_CALL(READ, reader->descriptor, reader->bytes, sizeof reader->bytes);
        reader->filled = reader->filled < 0 ? 0 : reader->filled;
    }
    return reader->used < reader->filled ? (unsigned char)reader->bytes[reader->used++] : -1;
}

/* Reads a hexadecimal number, and the byte after it. */
static uintptr_t next_address(struct maps_reader *reader)
{
    uintptr_t address = 0;

    for (int byte; (byte = next_byte(reader)) >= '0';)
        address = 16 * address + (uintptr_t)(byte >= 'a' ? byte - 'a' + 10 : byte - '0');
    return address;
}

/* Counts a range, and locks it if the pass does that. Like mlockall, this passes over
 * a mapping that cannot be locked or filled in. */
static void take_range(struct pass *pass, uintptr_t start, uintptr_t end)
{
    pass->total += end - start;
    if (pass->locks)
        SYSTEM_CALL(MLOCK2, start, end - start, pass->range_flags);
}

/* Takes the parts of a mapping that are not ours. The kernel may have merged one of ours with one of the program's. */
static void take_mapping(struct pass *pass, uintptr_t start, uintptr_t end)
{
    while (start < end) {
        struct system_span own = markpatch_next_own_mapping(start);

        if (!own.size || own.start >= end) {
            take_range(pass, start, end);
            return;
        }
        if (own.start > start)
            take_range(pass, start, own.start);
        start = own.start + own.size;
    }
}

/* Asks each trace's tool in turn for the list of mappings. The text is empty if none answers. */
static const char *mappings_from_tool(void)
{
    for (unsigned slot = 0; slot < TRACE_MAX_SESSIONS; slot++) {
        struct trace_session *session = live_session(slot);

        if (!session)
            continue;
        *agent_mappings() = '\0';
        markpatch_ask_tool(session, REQUEST_MAPPINGS);
        if (*(volatile char *)agent_mappings())
            return agent_mappings();
    }
    return "";
}

/* Makes one pass over all the mappings. Returns false if they could not be listed. */
static bool take_mappings(struct pass *pass)
{
    struct maps_reader reader;
    uintptr_t start, end;

    reader.used = reader.filled = 0;
    reader.descriptor = -1;
    if (is_allowed(FORBIDDEN(READ) | FORBIDDEN(CLOSE)))
        reader.descriptor = SYSTEM_CALL(OPENAT, CURRENT_DIRECTORY, "/proc/thread-self/maps", READ_AND_CLOSE_ON_EXEC);
    reader.text = reader.descriptor < 0 ? mappings_from_tool() : NULL;
    while (start = next_address(&reader), (end = next_address(&reader))) {
        if (sizeof end == 4 || (intptr_t)end > 0) /* The upper half has only the kernel's vsyscall page. */
            take_mapping(pass, start, end);
        for (int byte = 0; byte >= 0 && byte != '\n';)
            byte = next_byte(&reader);
    }
    if (reader.descriptor >= 0)
        SYSTEM_CALL(CLOSE, reader.descriptor);
    return pass->total;
}

/* Returns whether the process may lock this much. Beyond its limit only a privileged one may, which a trial mapping
 * finds out. That mapping cannot be accessed, and so takes no memory. */
static bool may_lock(size_t size)
{
    struct resource_limit limit = {0, 0};
    long trial;

    SYSTEM_CALL(PRLIMIT, 0, LIMIT_LOCKED, 0, &limit);
    if (size <= limit.soft)
        return true;
    size = (size_t)limit.soft + SYSTEM_LARGEST_PAGE;
    trial = SYSTEM_CALL(MMAP, 0, size, 0, SYSTEM_PRIVATE_ANONYMOUS | LOCKED_AND_UNRESERVED, -1);
    if (!system_failed(trial))
        SYSTEM_CALL(MUNMAP, trial, size);
    return !system_failed(trial);
}

bool markpatch_lock_program(int flags)
{
    struct pass measuring = {false, 0, 0}, locking = {true, flags & ON_FAULT ? RANGE_ON_FAULT : 0, 0};

    if (!(flags & CURRENT) || flags & ~(CURRENT | FUTURE | ON_FAULT) || !is_allowed(CALLS_FOR_LOCKING))
        return false;
    if (!take_mappings(&measuring) || !may_lock(measuring.total))
        return false;
    /* This comes first, so that nothing that another thread maps meanwhile is missed. */
    if (flags & FUTURE && SYSTEM_CALL(MLOCKALL, flags & ~CURRENT) != 0)
        return false;
    return take_mappings(&locking);
}
