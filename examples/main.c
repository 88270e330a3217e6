/* Prints its arguments, with a scope and a marker. The projects in this directory all build this program. */
#include <markpatch.h>
#include <stdio.h>

int main(int count, char **words)
{
    MARK_SCOPE(run, "%d words", count - 1);

    for (int index = 1; index < count; index++) {
        MARK(word, "%s", words[index]);
        puts(words[index]);
    }
    return 0;
}
