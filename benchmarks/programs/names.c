/* A small program with one function to fix. It prints how many characters of its argument were taken. */
#include <stdio.h>
#include <string.h>

static char name[64];

__attribute__((noipa)) int set_name(const char *text)
{
    size_t length = 0;

    while ((name[length] = text[length]))
        length++;
    return (int)length;
}

int main(int argc, char **argv)
{
    printf("%d\n", set_name(argv[argc - 1]));
    return 0;
}
