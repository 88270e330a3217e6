/* off ROUNDS: a loop whose site stays off. The build defines its arguments, FIRST and SECOND. */
#include <stdlib.h>

#include "site.h"

volatile unsigned long sum;

__attribute__((noinline)) unsigned long work(unsigned long rounds)
{
    for (unsigned long i = 0; i < rounds; i++) {
        sum += i;
        SITE(FIRST, SECOND);
    }
    return sum;
}

int main(int argc, char **argv)
{
    return argc != 2 || work(strtoul(argv[1], NULL, 10)) == 1;
}
