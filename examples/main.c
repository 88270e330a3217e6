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
