/* Keeps PostgreSQL's name for itself short. `postgres --help` shows the effect. */
#include <string.h>

const char *__real_get_progname(const char *path);

const char *__wrap_get_progname(const char *path)
{
    const char *name = __real_get_progname(path);

    return strlen(name) > 5 ? "fixed" : name;
}
