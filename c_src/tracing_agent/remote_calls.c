/* The functions that the tool has a stopped thread call. Each runs to its end and leaves no descriptor open, even if
 * the tool dies. */
#include "../recorder/event.h"
#include "tracing_agent.h"

enum { UNIX = 1, DATAGRAM = 2, CLOSE_ON_EXEC = 02000000, DONT_WAIT = 0x40, RECEIVE_CLOSE_ON_EXEC = 0x40000000 };
enum { SOCKET_LEVEL = 1, RIGHTS = 1, NOW_AND_GLOBAL = 0x102 };

/* The kernel's struct msghdr. */
struct message {
    void *name;
    int name_size;
    struct system_span *pieces;
    size_t piece_count;
    void *extra;
    size_t extra_size;
    unsigned flags;
};

/* A struct cmsghdr, with the descriptors that follow it. */
struct passed_files {
    size_t size;
    int level, type, descriptors[2];
};

static void close_files(const int descriptors[2])
{
    for (unsigned index = 0; index < 2; index++)
        if (descriptors[index] >= 0)
            SYSTEM_CALL(CLOSE, descriptors[index]);
}

/* Receives descriptors from the tool, and returns whether exactly `count` have come. A socket reaches the tool from any
 * namespace and any user. Anybody can send to it, so the files come with a secret that the tool has written here. */
static bool receive_files(struct remote_call *call, struct passed_files *passed, unsigned count)
{
    struct { unsigned short family; char name[sizeof call->socket_name]; } address = {UNIX, ""};
    char secret[sizeof call->secret] = "";
    struct system_span piece = {(uintptr_t)secret, sizeof secret};
    struct message message = {NULL, 0, &piece, 1, passed, sizeof *passed, 0};
    long socket = SYSTEM_CALL(SOCKET, UNIX, DATAGRAM | CLOSE_ON_EXEC);

    if (socket < 0)
        return false;
    passed->level = passed->type = 0;
    passed->descriptors[0] = passed->descriptors[1] = -1;
    __builtin_memcpy(address.name, call->socket_name, sizeof address.name);
    if (SYSTEM_CALL(BIND, socket, &address, sizeof address) == 0) {
        *(volatile long *)&call->socket = socket; /* The tool sees this at the next system call, and sends before it. */
        SYSTEM_CALL(RECVMSG, socket, &message, DONT_WAIT | RECEIVE_CLOSE_ON_EXEC);
    }
    SYSTEM_CALL(CLOSE, socket);
    if (passed->level != SOCKET_LEVEL || passed->type != RIGHTS)
        return false;
    if (passed->size == offsetof(struct passed_files, descriptors) + count * sizeof(int) &&
        __builtin_memcmp(secret, call->secret, sizeof secret) == 0)
        return true;
    close_files(passed->descriptors);
    return false;
}

/* Unmaps the tables, unless a session has them or a hit in an ended one may. */
static void release_tables(void)
{
    char *tables = agent()->tables;

    for (unsigned slot = 0; slot < TRACE_MAX_SESSIONS; slot++)
        if (session_in(slot) || agent()->ended[slot])
            return;
    agent()->tables = NULL;
    if (tables)
        SYSTEM_CALL(MUNMAP, tables, AGENT_TABLES_SIZE);
}

/* Maps a trace's shared file and a ring file, and puts the new session in its slot. */
long markpatch_join(struct remote_call *call)
{
    struct trace_session *session;
    struct passed_files passed;
    enum trace_fault fault = TRACE_NO_ROOM;

    if (!receive_files(call, &passed, 2))
        return AGENT_NO_FILE;
    markpatch_widen_limits();
    if (!agent()->tables)
        agent()->tables = markpatch_trace_map(AGENT_TABLES_SIZE);
    if (agent()->tables)
        fault = markpatch_trace_open(passed.descriptors[0], passed.descriptors[1], &call->host, &session);
    close_files(passed.descriptors);
    if (fault) {
        release_tables();
        markpatch_restore_limits();
        return fault;
    }
    session->number = ++agent()->joins;
    session->slot_bit = 1u << call->slot;
    session->forbidden = &agent()->restrictions.forbidden;
    session->modules = (const struct trace_modules *)agent()->tables;
    session->errno_function = &agent()->errno_function;
    /* Pairs with the load in session_in. */
    __atomic_store_n(&agent()->sessions[call->slot], session, __ATOMIC_RELEASE);
    return 0;
}

/* Moves the process to a ring file that the tool passes. This is for one that has dropped its privileges without
 * passing a hook, or that could get no ring file at the hook. */
long markpatch_change_ring_file(struct remote_call *call)
{
    struct passed_files passed;
    bool has_moved;

    if (!receive_files(call, &passed, 1))
        return AGENT_NO_FILE;
    has_moved = markpatch_move_to_ring_file(session_in((unsigned)call->slot), passed.descriptors[0]);
    close_files(passed.descriptors);
    return has_moved ? 0 : AGENT_BUSY;
}

/* Unmaps the ended sessions. The tool has seen every thread outside the agent since it took them out of their slots. */
long markpatch_leave(struct remote_call *unused)
{
    (void)unused;
    for (unsigned slot = 0; slot < TRACE_MAX_SESSIONS; slot++) {
        struct trace_session *session = __atomic_exchange_n(&agent()->ended[slot], NULL, __ATOMIC_RELAXED);

        if (session)
            markpatch_trace_close(session);
    }
    release_tables();
    markpatch_restore_limits();
    return 0;
}

/* Opens the runtime from a descriptor, for a process that cannot see its file. The dynamic linker knows libraries by
 * the spelling of their paths, so this one is spelled as no program would spell it. */
static void *open_passed_library(struct remote_call *call)
{
    char path[] = "/proc/thread-self/././fd/0000000000", *end = path + sizeof path - 11;
    struct passed_files passed;
    uint64_t rest;
    void *library;

    if (!receive_files(call, &passed, 1))
        return NULL;
    rest = (uint64_t)passed.descriptors[0];
    for (uint64_t digits = rest; divide(&digits, 10), digits;)
        end++;
    end[1] = '\0';
    do
        *end-- = (char)('0' + divide(&rest, 10));
    while (rest);
    library = call->dlopen(path, NOW_AND_GLOBAL);
    close_files(passed.descriptors);
    return library;
}

/* Loads the runtime if need be, and has it open its control channel. */
static void load_and_open(struct markpatch_marker *unused, const char *format, va_list args)
{
    struct remote_call *call = &agent()->call;
    int *error = agent()->errno_function(), saved = *error;
    void *library = NULL;

    (void)unused, (void)format, (void)args;
    if (!call->open_channel)
        library = call->path[0] ? call->dlopen(call->path, NOW_AND_GLOBAL) : open_passed_library(call);
    if (library)
        call->open_channel = (void (*)(void))call->dlsym(library, "__mark_open_channel");
    if (call->open_channel)
        call->open_channel();
    else
        call->error_text = call->dlerror();
    *error = saved;
}

/* Runs load_and_open as a marker's hook, so that the dispatcher saves the thread's vector registers around the C
 * library's code. */
long markpatch_load_runtime(struct remote_call *call)
{
    struct markpatch_marker marker = {.wish = MARKPATCH_WISH_OFF};
    struct site site = {0};

    marker.hook = load_and_open; /* In the initializer, this could become data with a relocation. */
    site.marker = (markpatch_offset)((uintptr_t)&marker - (uintptr_t)&site.marker);
    markpatch_enter_from_c(&site);
    return call->open_channel ? 0 : AGENT_NOT_LOADED;
}
