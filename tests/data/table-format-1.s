# A program with a marker table of format 1, spelled out with no help from the header.
# Users have binaries like it, so this file never changes.
    .text
    .globl main
    .type main, @function
main:
    push %rbx
.Lsite:
    .byte 0xa9
    .long .Lpath - . - 4
.Lback:
    xor %eax, %eax
    pop %rbx
    ret
.Lpath:
    lea .Lmarker(%rip), %rbx
    lea .Lformat(%rip), %rdi
    xor %eax, %eax
    call *(%rbx)
    jmp .Lback
    .size main, . - main

    .type probe, @function
probe:
    jmp puts@PLT
    .size probe, . - probe
.Lempty:
    ret

    .section .rodata
.Lformat: .asciz "a\tb"
.Lspelled: .asciz "\"a\\t\" \"b\""
.Lfile: .asciz "\"old.c\""

    .data
    .balign 8
.Lmarker:
    .quad .Lempty, .Lempty, 0, 0
    .long 8
    .byte 0, 0, 0, 0
    .asciz "old"
    .balign 4
.Lphase: .long 0

    .section markpatch1, "a"
    .balign 4
.Lstart:
    .byte 2, 0, 5, 0
    .long 12, .Lmarker - ., .Lsite - ., .Lpath - ., 0
    .byte 1, 0, 0, 0
    .long 12, .Lmarker - ., .Lpath - ., .Lspelled - ., .Lfile - .
.Lend:

    .section .note.markpatch, "a", @note
    .balign 4
    .long 10, 16, 1
    .asciz "markpatch"
    .balign 4
    .long 1, .Lstart - ., .Lend - ., .Lphase - .

    .section .note.GNU-stack, "", @progbits
