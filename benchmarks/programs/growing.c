/* Makes the calls that benchmarks/reading.py records: growing SHAPE COUNT EACH
 *
 *   keys       one thread calls `step` EACH times with each of COUNT numbers
 *   threads    COUNT threads, all alive at once, call it EACH times
 *   processes  COUNT children, one after another, call it EACH times and exit inside `serve`
 */
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

enum { BURST = 5000 }; /* calls between two pauses, in which the tool empties the ring */

static int count, each;
static pthread_barrier_t barrier;

__attribute__((noipa)) int step(int key)
{
    return key + 1;
}

__attribute__((noipa)) void serve(void)
{
    for (int n = 0; n < each; n++)
        step(n);
    _exit(0);
}

static void *work(void *unused)
{
    pthread_barrier_wait(&barrier);
    for (int n = 0; n < each; n++)
        step(n);
    pthread_barrier_wait(&barrier);
    return unused;
}

static void use_keys(void)
{
    for (long n = 0; n < (long)count * each; n++) {
        step(n % count);
        if (n % BURST == 0)
            usleep(500);
    }
}

static void start_threads(void)
{
    pthread_t threads[count];

    pthread_barrier_init(&barrier, NULL, count);
    for (int n = 0; n < count; n++)
        if (pthread_create(&threads[n], NULL, work, NULL))
            exit(1);
    for (int n = 0; n < count; n++)
        pthread_join(threads[n], NULL);
}

static void fork_children(void)
{
    for (int n = 0; n < count; n++) {
        pid_t child = fork();

        if (child < 0)
            exit(1);
        if (child == 0)
            serve();
        waitpid(child, NULL, 0);
    }
}

int main(int word_count, char **words)
{
    if (word_count != 4)
        return 2;
    count = atoi(words[2]), each = atoi(words[3]);
    if (!strcmp(words[1], "keys"))
        use_keys();
    else if (!strcmp(words[1], "threads"))
        start_threads();
    else
        fork_children();
    return 0;
}
