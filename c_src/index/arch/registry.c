/* Lists the instruction sets that the code index knows. */
#include "../internal.h"

extern const struct isa x86_64_isa, i386_isa, aarch64_isa, arm_isa, thumb_isa;

const struct isa *const isas[] = {&x86_64_isa, &i386_isa, &aarch64_isa, &arm_isa, &thumb_isa};
const unsigned isa_count = sizeof isas / sizeof *isas;

_Static_assert(sizeof isas / sizeof *isas <= MOST_ISAS, "MOST_ISAS is too small");
