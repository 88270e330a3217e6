/* What the tool has a stopped thread do. Each runs to its end and leaves no descriptor, even if the tool dies. */
#include "tracing_agent.h"

enum { UNIX = 1, DATAGRAM = 2, CLOSE_ON_EXEC = 02000000, DONT_WAIT = 0x40, RECEIVE_CLOSE_ON_EXEC = 0x40000000 };
enum { SOCKET_LEVEL = 1, RIGHTS = 1, NOW_AND_GLOBAL = 0x102 };

struct message { /* the kernel's struct msghdr */
    void *name;
    int name_size;
    struct system_span *pieces;
    size_t piece_count;
    void *extra;
    size_t extra_size;
    unsigned flags;
};

struct passed_files { /* a struct cmsghdr and its descriptors */
    size_t size;
    int level, type, descriptors[2];
};

static void close_files(const int descriptors[2])
{
    for (unsigned index = 0; index < 2; index++)
        if (descriptors[index] >= 0)
            SYSTEM_CALL(CLOSE, descriptors[index]);
}

/* A socket reaches the tool from any namespace and any user. Anybody can send to it, so the files come
 * with a secret that the tool has written into this process. Returns whether exactly `count` have come. */
static bool receive_files(struct order *order, struct passed_files *passed, unsigned count)
{
    struct { unsigned short family; char name[sizeof order->socket_name]; } address = {UNIX, ""};
    char secret[sizeof order->secret] = "";
    struct system_span piece = {(uintptr_t)secret, sizeof secret};
    struct message message = {NULL, 0, &piece, 1, passed, sizeof *passed, 0};
    long socket = SYSTEM_CALL(SOCKET, UNIX, DATAGRAM | CLOSE_ON_EXEC);

    if (socket < 0)
        return false;
    passed->level = passed->type = 0;
    passed->descriptors[0] = passed->descriptors[1] = -1;
    __builtin_memcpy(address.name, order->socket_name, sizeof address.name);
    if (SYSTEM_CALL(BIND, socket, &address, sizeof address) == 0) {
        *(volatile long *)&order->socket = socket; /* the tool looks at each system call, and sends before the next */
        SYSTEM_CALL(RECVMSG, socket, &message, DONT_WAIT | RECEIVE_CLOSE_ON_EXEC);
    }
    SYSTEM_CALL(CLOSE, socket);
    if (passed->level != SOCKET_LEVEL || passed->type != RIGHTS)
        return false;
    if (passed->size == offsetof(struct passed_files, descriptors) + count * sizeof(int) &&
        __builtin_memcmp(secret, order->secret, sizeof secret) == 0)
        return true;
    close_files(passed->descriptors);
    return false;
}

long markpatch_join(struct order *order)
{
    struct trace_session *session;
    struct passed_files passed;
    enum trace_fault fault;

    if (!receive_files(order, &passed, 2))
        return RESIDENT_NO_FILE;
    markpatch_widen_limits();
    fault = markpatch_trace_open(passed.descriptors[0], passed.descriptors[1], &order->host, &session);
    close_files(passed.descriptors);
    if (fault) {
        markpatch_restore_limits();
        return fault;
    }
    session->forbidden = &resident()->restrictions.forbidden;
    session->modules = resident_modules();
    session->errno_function = &resident()->errno_function;
    /* Pairs with the load in session_in. */
    __atomic_store_n(&resident()->sessions[order->slot], session, __ATOMIC_RELEASE);
    return 0;
}

/* For a process that has dropped its privileges without passing a hook, or could get no ring file there. */
long markpatch_change_ring_file(struct order *order)
{
    struct passed_files passed;
    bool has_moved;

    if (!receive_files(order, &passed, 1))
        return RESIDENT_NO_FILE;
    has_moved = markpatch_move_to_ring_file(session_in((unsigned)order->slot), passed.descriptors[0]);
    close_files(passed.descriptors);
    return has_moved ? 0 : RESIDENT_BUSY;
}

/* The tool has seen every thread outside the resident since it moved these sessions out of their slots. */
long markpatch_leave(struct order *unused)
{
    (void)unused;
    for (unsigned slot = 0; slot < TRACE_MAX_SESSIONS; slot++) {
        struct trace_session *session = __atomic_exchange_n(&resident()->ended[slot], NULL, __ATOMIC_RELAXED);

        if (session)
            markpatch_trace_close(session);
    }
    markpatch_restore_limits();
    return 0;
}

/* For a process that cannot see the runtime's file. No program spells a path so, and the loader goes by spelling. */
static void *open_passed_library(struct order *order)
{
    char path[] = "/proc/thread-self/././fd/0000000000", *end = path + sizeof path - 11;
    struct passed_files passed;
    uint64_t rest;
    void *library;

    if (!receive_files(order, &passed, 1))
        return NULL;
    rest = (uint64_t)passed.descriptors[0];
    for (uint64_t digits = rest; divide(&digits, 10), digits;)
        end++;
    end[1] = '\0';
    do
        *end-- = (char)('0' + divide(&rest, 10));
    while (rest);
    library = order->dlopen(path, NOW_AND_GLOBAL);
    close_files(passed.descriptors);
    return library;
}

static void load_and_open(struct markpatch_marker *unused, const char *format, va_list args)
{
    struct order *order = &resident()->order;
    int *error = resident()->errno_function(), saved = *error;
    void *library = NULL;

    (void)unused, (void)format, (void)args;
    if (!order->open_channel)
        library = order->path[0] ? order->dlopen(order->path, NOW_AND_GLOBAL) : open_passed_library(order);
    if (library)
        order->open_channel = (void (*)(void))order->dlsym(library, "__mark_open_channel");
    if (order->open_channel)
        order->open_channel();
    else
        order->complaint = order->dlerror();
    *error = saved;
}

/* The C library is called as a marker's hook, so that the agent keeps the thread's vector registers. */
long markpatch_load_runtime(struct order *order)
{
    struct markpatch_marker marker = {.wish = MARKPATCH_WISH_OFF};
    struct site site = {0, 0, 0, 0, 0, 0};

    marker.hook = load_and_open; /* not in the initializer, which could become data with a relocation */
    site.marker = (markpatch_offset)((uintptr_t)&marker - (uintptr_t)&site.marker);
    markpatch_enter_from_c(&site);
    return order->open_channel ? 0 : RESIDENT_NOT_LOADED;
}
