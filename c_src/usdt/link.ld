/* One position-independent block of code and constants, and its unwind entries. */
SECTIONS {
    . = 0;
    .text : { KEEP(*(.head)) *(.text .text.*) *(.rodata .rodata.*) }
    .eh_frame : { *(.eh_frame) }
    .unwanted : { *(.got .data .data.* .bss .bss.*) }
    ASSERT(SIZEOF(.unwanted) == 0, "the added code may have no data")
    /DISCARD/ : { *(.note .note.*) *(.comment) }
}
