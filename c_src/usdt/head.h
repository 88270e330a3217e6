/* The start of the linked code: where the tool finds its parts, and the struct file that it fills in. */
    .section .head, "ax"
head:
    .long markpatch_enter - head, framed - head, unframed - head, left - head
    .long markpatch_init - head, markpatch_fini - head
    .globl markpatch_file
    .hidden markpatch_file
markpatch_file:
    .zero 32
    .hidden markpatch_init
    .hidden markpatch_fini
    .section .note.GNU-stack, "", %progbits
    .text
    .balign 16
    .globl markpatch_system_call, markpatch_call_slot
