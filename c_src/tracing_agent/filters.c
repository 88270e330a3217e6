/* Finds out which of our system calls a seccomp filter allows, by running its classic BPF program on each.
 *
 * Only the call's number and the architecture are given. A call whose fate depends on anything else counts as
 * forbidden, and so does one that the filter fails, traps or passes to a supervisor.
 */
#include <markpatch/notes.h>

#include "tracing_agent.h"

/* The kernel's struct sock_filter. */
struct filter_instruction {
    uint16_t code;
    unsigned char if_true, if_false;
    uint32_t constant;
};

/* The kernel's struct sock_fprog. */
struct filter_program {
    unsigned short length;
    const struct filter_instruction *instructions;
};

enum { MOST_INSTRUCTIONS = 4096, MEMORY_WORDS = 16, NUMBER_AT = 0, ARCHITECTURE_AT = 4 };
enum { ACTION_BITS = 16, ACTION_ALLOW = 0x7fff, ACTION_LOG = 0x7ffc }; /* The action is a result's high half. */

/* The parts of an instruction's code, as in linux/bpf_common.h. */
enum { CLASS = 0x07, OPERATION = 0xf0, FROM_X = 0x08 };
enum { CLASS_ARITHMETIC = 4, CLASS_JUMP = 5 };
enum { ADD = 0x00, SUBTRACT = 0x10, MULTIPLY = 0x20, OR = 0x40, AND = 0x50, LEFT = 0x60, RIGHT = 0x70, XOR = 0xa0 };
enum { ALWAYS = 0x00, IF_SAME = 0x10, IF_ABOVE = 0x20, IF_NOT_BELOW = 0x30, IF_ANY_BIT = 0x40 };
/* The codes of the other instructions that a seccomp filter may have. */
enum { LOAD_CONSTANT = 0x00, LOAD_DATA = 0x20, LOAD_MEMORY = 0x60, LOAD_X_CONSTANT = 0x01, LOAD_X_MEMORY = 0x61 };
enum { STORE = 0x02, STORE_X = 0x03, RETURN_CONSTANT = 0x06, RETURN_A = 0x16, A_TO_X = 0x07, X_TO_A = 0x80 | A_TO_X };

/* The registers and the scratch memory of classic BPF. */
struct filter_machine {
    uint32_t a, x, memory[MEMORY_WORDS];
};

/* Applies an arithmetic operation to the accumulator. Returns false for one that this does not know. */
static bool calculate(uint32_t *a, unsigned operation, uint32_t operand)
{
    switch (operation) {
    case ADD: *a += operand; return true;
    case SUBTRACT: *a -= operand; return true;
    case MULTIPLY: *a *= operand; return true;
    case OR: *a |= operand; return true;
    case AND: *a &= operand; return true;
    case XOR: *a ^= operand; return true;
    case LEFT: *a <<= operand % 32; return true;
    case RIGHT: *a >>= operand % 32; return true;
    default: return false;
    }
}

/* Returns how many instructions a jump skips. An unknown kind of jump leaves the program. */
static uint32_t jump_distance(struct filter_instruction jump, uint32_t a, uint32_t operand)
{
    switch (jump.code & OPERATION) {
    case ALWAYS: return jump.constant;
    case IF_SAME: return a == operand ? jump.if_true : jump.if_false;
    case IF_ABOVE: return a > operand ? jump.if_true : jump.if_false;
    case IF_NOT_BELOW: return a >= operand ? jump.if_true : jump.if_false;
    case IF_ANY_BIT: return a & operand ? jump.if_true : jump.if_false;
    default: return MOST_INSTRUCTIONS;
    }
}

/* Carries out a load, a store or a move. Returns false for a load of what is not given, such as an argument. */
static bool move(struct filter_machine *machine, struct filter_instruction instruction, uint32_t number)
{
    uint32_t constant = instruction.constant, *word = &machine->memory[constant % MEMORY_WORDS];

    switch (instruction.code) {
    case LOAD_DATA:
        machine->a = constant == NUMBER_AT ? number : MACHINE_AUDIT_ARCH;
        return constant == NUMBER_AT || constant == ARCHITECTURE_AT;
    case LOAD_CONSTANT: machine->a = constant; return true;
    case LOAD_MEMORY: machine->a = *word; return true;
    case LOAD_X_CONSTANT: machine->x = constant; return true;
    case LOAD_X_MEMORY: machine->x = *word; return true;
    case STORE: *word = machine->a; return true;
    case STORE_X: *word = machine->x; return true;
    case A_TO_X: machine->x = machine->a; return true;
    case X_TO_A: machine->a = machine->x; return true;
    default: return false;
    }
}

/* Returns whether a filter allows a system call, whatever its arguments are. */
static MARKPATCH_UNCHECKED bool allows(struct filter_program program, uint32_t number)
{
    struct filter_machine machine; /* The kernel rejects a program that reads memory before it writes it. */

    machine.a = machine.x = 0;
    for (uint64_t at = 0; at < program.length; at++) {
        struct filter_instruction instruction = program.instructions[at];
        uint32_t operand = instruction.code & FROM_X ? machine.x : instruction.constant;

        if (instruction.code == RETURN_CONSTANT || instruction.code == RETURN_A) {
            uint32_t action = (instruction.code == RETURN_A ? machine.a : instruction.constant) >> ACTION_BITS;

            return action == ACTION_ALLOW || action == ACTION_LOG;
        }
        if ((instruction.code & CLASS) == CLASS_JUMP)
            at += jump_distance(instruction, machine.a, operand);
        else if ((instruction.code & CLASS) == CLASS_ARITHMETIC
                     ? !calculate(&machine.a, instruction.code & OPERATION, operand)
                     : !move(&machine, instruction, number))
            return false;
    }
    return false;
}

MARKPATCH_UNCHECKED bool markpatch_judge_filter(uintptr_t address, uintptr_t *forbidden)
{
    struct filter_program program;

    *forbidden = FORBIDDEN_ALL_CALLS;
    if (!is_allowed(FORBIDDEN(SIGPROCMASK)) && !is_allowed(FORBIDDEN(FUTEX))) /* The filter cannot be read safely. */
        return true;
    if (!system_can_read_all(address, sizeof program))
        return false;
    program = *(const struct filter_program *)address;
    if (!program.length || program.length > MOST_INSTRUCTIONS ||
        !system_can_read_all((uintptr_t)program.instructions, program.length * sizeof *program.instructions))
        return false;
#define CLEAR_IF_ALLOWED(name) \
    if (allows(program, MACHINE_##name)) \
        *forbidden &= ~FORBIDDEN(name);
    EACH_FILTERED_CALL(CLEAR_IF_ALLOWED)
    if (*forbidden & FORBIDDEN(MUNMAP)) /* Mapping a ring with mremap makes a larger mapping, which munmap trims. */
        *forbidden |= FORBIDDEN(MREMAP);
    return true;
}
