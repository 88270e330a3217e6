/* Matches a list of patterns against a marker's name. */
#include "../shared/glob.h"

#include "registry.h"

bool markpatch_matches_any(const char *patterns, const char *name)
{
    for (; *patterns; patterns += strlen(patterns) + 1)
        if (glob_matches(patterns, name))
            return true;
    return false;
}
