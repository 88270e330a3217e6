"""Has Patcherex2 make the same change as names_fix.c. It can call neither strlen nor the old function."""

import sys

from patcherex2 import ModifyFunctionPatch, Patcherex

CODE = """
int set_name(const char *text)
{
    int length = 0;
    while (text[length])
        length++;
    return length > 15 ? -1 : length;
}
"""

patcher = Patcherex(sys.argv[1], target_opts={"compiler": "clang19"})
patcher.patches.append(ModifyFunctionPatch("set_name", CODE))
patcher.apply_patches()
patcher.save_binary(sys.argv[2])
