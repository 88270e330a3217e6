/* Links one position-independent block of code and constants, and its unwind entries. The section .gate holds the
 * remote-call stub (arch/head.h), which is copied on its own. */
SECTIONS {
    . = 0;
    .text : { KEEP(*(.head)) *(.text .text.*) *(.rodata .rodata.*) }
    .unwanted : { *(.got .data .data.* .bss .bss.*) }
    ASSERT(SIZEOF(.unwanted) == 0, "the added code may have no data")
    .gate 0 : { KEEP(*(.gate)) }
    .debug_frame 0 : { *(.debug_frame) }
    /DISCARD/ : { *(.note .note.*) *(.comment) *(.debug_*) *(*exidx*) }
    ASSERT(markpatch_file == 0, "the added code must start with its struct file")
}
