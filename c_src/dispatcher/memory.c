/* What a compiler may call even in freestanding code. */
#include <stddef.h>

void *memset(void *to, int byte, size_t size)
{
    for (volatile char *at = to; size--;)
        *at++ = (char)byte;
    return to;
}

void *memcpy(void *to, const void *from, size_t size)
{
    for (size_t index = 0; index < size; index++)
        ((volatile char *)to)[index] = ((const char *)from)[index];
    return to;
}

int memcmp(const void *left, const void *right, size_t size)
{
    for (const volatile unsigned char *a = left, *b = right; size--; a++, b++)
        if (*a != *b)
            return *a - *b;
    return 0;
}
