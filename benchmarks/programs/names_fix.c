/* Rejects a name that is too long for names.c. */
#include <string.h>

int __real_set_name(const char *text);

int __wrap_set_name(const char *text)
{
    return strlen(text) > 15 ? -1 : __real_set_name(text);
}
