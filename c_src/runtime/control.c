/* The control channel: a thread that serves an abstract Unix socket, one request to a connection.
 *
 * The thread never waits for a client. Its descriptors are in the program's table, so that a probe
 * library's constructor sees the program's files; the program may therefore close or reuse them,
 * and each is checked before use. If it does that to the listener, the channel moves to a table of
 * its own (control_table.c).
 */
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include "control.h"
#include "file_status.h"
#include "trace.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/random.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <time.h>
#include <unistd.h>

enum {
    MAX_CLIENTS = 32,
    PATIENCE_MS = 5000,  /* for a client's request */
    CHECK_MS = 500,      /* between looks at the listener, and at whether the program has ended */
    UNMAPPED_USER = 65534,
};

/* One of our sockets. Its inode and device tell whether the descriptor still leads to it. */
struct endpoint {
    int open, descriptor;
    unsigned long long inode;
    dev_t device;
};

/* A connection that has been accepted. */
static struct client {
    struct endpoint socket;
    long long accepted_ms;
    void (*disconnected)(void *); /* set once a command has kept the connection */
    void *context;
} clients[MAX_CLIENTS];

static struct endpoint listener;
static int enabled, serving;
static int follows_forks; /* whether each forked child gets a thread, which only the environment asks for */
static pthread_t server;

/* Returns whether the request's body is an absolute path. If not, this fails the reply. */
static int names_a_file(const struct control_request *request, struct control_reply *reply)
{
    if (request->body[0] == '/' && strlen(request->body) == request->size)
        return 1;
    markpatch_control_fail(reply, "the request does not hold an absolute path");
    return 0;
}

static void load(struct control_request *request, struct control_reply *reply)
{
    if (names_a_file(request, reply))
        markpatch_library_load(request->body, reply);
}

static void unload(struct control_request *request, struct control_reply *reply)
{
    if (names_a_file(request, reply))
        markpatch_library_unload(request->body, reply);
}

static const struct {
    control_command *run;
    int runs_users_code; /* which must see the program's descriptors */
} commands[] = {
    [CONTROL_LOAD] = {load, 1},
    [CONTROL_UNLOAD] = {unload, 1},
    [CONTROL_TRACE] = {markpatch_trace_command, 0},
};

static long long now_ms(void)
{
    struct timespec now;

    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000LL + now.tv_nsec / 1000000;
}

/* Moves a descriptor away from the numbers that programs count on. Going past 1024 would only
 * make the kernel's table bigger. */
static int move_high(int descriptor)
{
    struct rlimit limit;
    int top = getrlimit(RLIMIT_NOFILE, &limit) == 0 && limit.rlim_cur < 1024 ? (int)limit.rlim_cur : 1024;
    int moved = fcntl(descriptor, F_DUPFD_CLOEXEC, top - top / 8);

    if (moved < 0)
        return descriptor;
    close(descriptor);
    return moved;
}

/* Makes a new descriptor the endpoint's. */
static void adopt(struct endpoint *endpoint, int descriptor)
{
    file_status status;

    descriptor = move_high(descriptor);
    if (status_of_descriptor(descriptor, &status) == 0)
        *endpoint = (struct endpoint){1, descriptor, status.st_ino, status.st_dev};
}

/* Returns whether an endpoint is open, and the program has neither closed nor reused its descriptor. */
static int is_ours(const struct endpoint *endpoint)
{
    file_status status;

    return endpoint->open && status_of_descriptor(endpoint->descriptor, &status) == 0 && status.st_ino == endpoint->inode &&
           status.st_dev == endpoint->device;
}

static void release(struct endpoint *endpoint)
{
    if (is_ours(endpoint))
        close(endpoint->descriptor);
    endpoint->open = 0;
}

/* Listens on an abstract name, which the tool finds in /proc/PID/net/unix. The name's random part keeps others from
 * taking it first, and tells apart processes that have the same number in different pid namespaces. */
static void open_listener(void)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    unsigned long long nonce;
    int length, descriptor = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);

    listener.open = 0;
    if (descriptor < 0)
        return;
    if (getrandom(&nonce, sizeof nonce, GRND_NONBLOCK) != sizeof nonce)
        nonce = (unsigned long long)now_ms() << 32 ^ (size_t)&nonce;
    length = snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "markpatch.%d.%016llx", getpid(), nonce);
    if (bind(descriptor, (struct sockaddr *)&address, offsetof(struct sockaddr_un, sun_path) + 1 + length) == 0 &&
        listen(descriptor, 2 * MAX_CLIENTS) == 0)
        adopt(&listener, descriptor);
    else
        close(descriptor);
}

/* Returns whether our user namespace maps every user id, as the initial one does. */
static int every_user_is_mapped(void)
{
    char map[64] = "";
    int descriptor = open("/proc/self/uid_map", O_RDONLY | O_CLOEXEC), whole;

    if (descriptor < 0)
        return 0;
    whole = read(descriptor, map, sizeof map - 1) > 0 && strstr(map, " 4294967295\n");
    close(descriptor);
    return whole;
}

/* Returns whether a client is root or the process's own user. A process that can switch back to another user is not its
 * effective user's own. In a user namespace, all strangers appear as one user, which may be the process's too. */
static int is_allowed(int descriptor)
{
    struct ucred peer;
    socklen_t size = sizeof peer;
    uid_t real, effective, saved;

    if (getsockopt(descriptor, SOL_SOCKET, SO_PEERCRED, &peer, &size) != 0 || getresuid(&real, &effective, &saved) != 0)
        return 0;
    if (peer.uid == 0)
        return 1;
    return peer.uid == real && peer.uid == effective && peer.uid == saved &&
           (peer.uid != UNMAPPED_USER || every_user_is_mapped());
}

static void send_reply(int descriptor, const struct control_reply *reply)
{
    unsigned char message[CONTROL_HEADER + CONTROL_MAX_BODY];

    send(descriptor, message, markpatch_control_encode(reply, message), MSG_DONTWAIT | MSG_NOSIGNAL);
}

/* Sends a failure to a new client without reading its request, and closes the connection. */
static void turn_away(int descriptor, const char *why)
{
    struct control_reply reply = {0};

    markpatch_control_fail(&reply, "%s", why);
    send_reply(descriptor, &reply);
    close(descriptor);
}

/* Closes a client's connection, and tells any command that had kept it. */
static void drop(struct client *client)
{
    void (*disconnected)(void *) = client->disconnected;

    release(&client->socket);
    client->disconnected = NULL;
    if (disconnected)
        disconnected(client->context);
}

/* Returns a free slot, or else frees that of the client that has been silent for longest. Returns null if every
 * connection is kept by a command. */
static struct client *find_client_slot(void)
{
    struct client *oldest = NULL;

    for (struct client *client = clients; client < clients + MAX_CLIENTS; client++) {
        if (!client->socket.open)
            return client;
        if (!client->disconnected && (!oldest || client->accepted_ms < oldest->accepted_ms))
            oldest = client;
    }
    if (oldest)
        drop(oldest);
    return oldest;
}

/* Accepts one connection, or turns it away. */
static void admit(void)
{
    int descriptor = accept4(listener.descriptor, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK);
    struct client *client;

    if (descriptor < 0) {
        if (errno != EAGAIN) /* out of descriptors: the listener stays ready, and we must not spin */
            poll(NULL, 0, CHECK_MS);
    } else if (!is_allowed(descriptor)) {
        turn_away(descriptor, "it answers only its own user or root; run markpatch as one of those");
    } else if (!(client = find_client_slot())) {
        turn_away(descriptor, "its control channel has too many clients; end one of them");
    } else {
        client->accepted_ms = now_ms();
        adopt(&client->socket, descriptor);
    }
}

/* Returns the first descriptor that came with a message, or -1. Any others are closed. */
static int passed_descriptor(struct msghdr *header)
{
    struct cmsghdr *part = CMSG_FIRSTHDR(header);
    int first = -1;

    if (!part || part->cmsg_level != SOL_SOCKET || part->cmsg_type != SCM_RIGHTS)
        return -1;
    for (size_t at = 0; CMSG_LEN(at + sizeof(int)) <= part->cmsg_len; at += sizeof(int)) {
        int descriptor;

        memcpy(&descriptor, CMSG_DATA(part) + at, sizeof descriptor);
        if (first < 0)
            first = move_high(descriptor);
        else
            close(descriptor);
    }
    return first;
}

/* Reads a client's request, runs its command, and sends the reply. */
static void answer(struct client *client)
{
    unsigned char message[CONTROL_HEADER + CONTROL_MAX_BODY + 1]; /* one more, to tell if it is too long */
    _Alignas(struct cmsghdr) char extra[CMSG_SPACE(sizeof(int))];
    struct iovec buffer = {message, sizeof message};
    struct msghdr header = {.msg_iov = &buffer, .msg_iovlen = 1, .msg_control = extra, .msg_controllen = sizeof extra};
    struct control_request request;
    struct control_reply reply = {0};
    ssize_t size = recvmsg(client->socket.descriptor, &header, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
    const char *fault;

    if (size < 0) {
        if (errno != EAGAIN)
            drop(client);
        return;
    }
    request.descriptor = passed_descriptor(&header);
    if ((fault = markpatch_control_parse(message, (size_t)size, &request)))
        markpatch_control_fail(&reply, "%s", fault);
    else if (request.command >= sizeof commands / sizeof *commands || !commands[request.command].run)
        markpatch_control_fail(&reply, "its runtime has no command %u; restart it with a newer one", request.command);
    else if (commands[request.command].runs_users_code)
        markpatch_control_run_in_program(commands[request.command].run, &request, &reply);
    else
        commands[request.command].run(&request, &reply);
    if (request.descriptor >= 0)
        close(request.descriptor);
    if (is_ours(&client->socket))
        send_reply(client->socket.descriptor, &reply);
    client->context = reply.context;
    client->disconnected = reply.disconnected;
    if (!client->disconnected || !client->socket.open)
        drop(client);
}

/* Waits up to CHECK_MS for connections and requests, and handles those that have come. */
static void serve_once(void)
{
    struct pollfd waits[1 + MAX_CLIENTS];
    struct client *waiting[1 + MAX_CLIENTS];
    nfds_t count = 1;

    waits[0] = (struct pollfd){listener.open ? listener.descriptor : -1, POLLIN, 0};
    for (struct client *client = clients; client < clients + MAX_CLIENTS; client++) {
        if (!client->socket.open)
            continue;
        if (!is_ours(&client->socket) || (!client->disconnected && now_ms() - client->accepted_ms > PATIENCE_MS)) {
            drop(client);
            continue;
        }
        waiting[count] = client;
        waits[count++] = (struct pollfd){client->socket.descriptor, POLLIN, 0};
    }
    if (poll(waits, count, CHECK_MS) < 0) {
        if (errno != EINTR)
            poll(NULL, 0, CHECK_MS);
        return;
    }
    for (nfds_t index = 1; index < count; index++) {
        if (!waits[index].revents)
            continue;
        if (waiting[index]->disconnected || !is_ours(&waiting[index]->socket))
            drop(waiting[index]);
        else
            answer(waiting[index]);
    }
    if (waits[0].revents && is_ours(&listener))
        admit();
}

/* Serves from a table of its own, until the program has ended. Any connections stay behind in the program's table,
 * since it is not safe to close them while the program is closing descriptors too. */
static void serve_apart(void)
{
    memset(clients, 0, sizeof clients);
    listener.open = 0;
    while (!markpatch_program_has_ended()) {
        markpatch_trace_check();
        if (!listener.open)
            open_listener();
        serve_once();
    }
}

static void *serve(void *unused)
{
    pthread_setname_np(pthread_self(), "markpatch");
    while (!markpatch_program_has_ended()) {
        markpatch_trace_check();
        if (!is_ours(&listener)) {
            if (listener.open && markpatch_control_serve_apart(serve_apart))
                break;
            open_listener();
        }
        serve_once();
    }
    return unused; /* libc ends the process, as it would have with the program's last thread */
}

/* Starts the channel's thread, with every signal blocked. The listener is made here and not on the thread, where it
 * would for a moment hold a low number that the program may be about to open. */
static void start_server(void)
{
    sigset_t all, before;

    open_listener();
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    serving = pthread_create(&server, NULL, serve, NULL) == 0;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (serving)
        pthread_detach(server);
    else
        release(&listener);
}

/* Returns whether this is the channel's thread. In a forked child it is, if a probe library's constructor has forked.
 */
static int is_server_thread(void)
{
    return serving && pthread_equal(server, pthread_self());
}

static void restart_server(void)
{
    int saved = errno;

    if (!is_server_thread())
        start_server();
    errno = saved;
}

/* Both "on-demand" and "startup" obey the rest of the environment, as 1 does, but open no channel.
 * They differ only to the tool, which may open the channel later under the first. */
void markpatch_control_start(void)
{
    const char *setting = getenv("MARKPATCH_CONTROL");
    int saved = errno;

    if (!setting || getauxval(AT_SECURE))
        return;
    enabled = follows_forks = strcmp(setting, "1") == 0;
    if (enabled || strcmp(setting, "on-demand") == 0 || strcmp(setting, "startup") == 0) {
        markpatch_trace_startup();
        markpatch_control_startup();
    }
    if (enabled) {
        markpatch_control_follow_forks(restart_server);
        start_server();
    }
    errno = saved;
}

void markpatch_control_open(void)
{
    if (enabled)
        return;
    enabled = 1;
    start_server();
}

void markpatch_control_forked(void)
{
    int saved = errno;

    markpatch_trace_forked();
    markpatch_control_table_forked();
    if (!enabled)
        return;
    release(&listener);
    for (struct client *client = clients; client < clients + MAX_CLIENTS; client++) {
        client->disconnected = NULL;
        release(&client->socket);
    }
    if (!follows_forks && !is_server_thread())
        enabled = serving = 0; /* The tool opens the child's channel if it needs that. */
    errno = saved;
}
