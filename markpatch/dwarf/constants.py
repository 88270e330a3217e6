"""The constants of DWARF that markpatch uses, without their `DW_TAG_` and similar prefixes."""

NORMAL_CALL = 1  # DW_CC_normal
LTO_UNIT = "<artificial>"  # the name that gcc gives a unit which link-time optimisation has made


class Tag:
    """The kinds of entry."""

    ARRAY_TYPE = 0x01
    CLASS_TYPE = 0x02
    ENUMERATION_TYPE = 0x04
    FORMAL_PARAMETER = 0x05
    LEXICAL_BLOCK = 0x0B
    MEMBER = 0x0D
    POINTER_TYPE = 0x0F
    REFERENCE_TYPE = 0x10
    STRUCTURE_TYPE = 0x13
    SUBROUTINE_TYPE = 0x15
    TYPEDEF = 0x16
    UNION_TYPE = 0x17
    UNSPECIFIED_PARAMETERS = 0x18
    INHERITANCE = 0x1C
    INLINED_SUBROUTINE = 0x1D
    SUBRANGE_TYPE = 0x21
    BASE_TYPE = 0x24
    CONST_TYPE = 0x26
    SUBPROGRAM = 0x2E
    VARIABLE = 0x34
    VOLATILE_TYPE = 0x35
    RESTRICT_TYPE = 0x37
    NAMESPACE = 0x39
    IMPORTED_UNIT = 0x3D
    RVALUE_REFERENCE_TYPE = 0x42
    ATOMIC_TYPE = 0x47
    GNU_FORMAL_PARAMETER_PACK = 0x4108


class At:
    """The names of attributes."""

    LOCATION = 0x02
    NAME = 0x03
    BYTE_SIZE = 0x0B
    BIT_OFFSET = 0x0C
    BIT_SIZE = 0x0D
    STMT_LIST = 0x10
    LANGUAGE = 0x13
    IMPORT = 0x18
    COMP_DIR = 0x1B
    CONST_VALUE = 0x1C
    INLINE = 0x20
    PRODUCER = 0x25
    PROTOTYPED = 0x27
    UPPER_BOUND = 0x2F
    ABSTRACT_ORIGIN = 0x31
    ARTIFICIAL = 0x34
    CALLING_CONVENTION = 0x36
    COUNT = 0x37
    DATA_MEMBER_LOCATION = 0x38
    DECL_COLUMN = 0x39
    DECL_FILE = 0x3A
    DECL_LINE = 0x3B
    DECLARATION = 0x3C
    ENCODING = 0x3E
    EXTERNAL = 0x3F
    FRAME_BASE = 0x40
    SPECIFICATION = 0x47
    TYPE = 0x49
    VIRTUALITY = 0x4C
    CALL_COLUMN = 0x57
    CALL_FILE = 0x58
    CALL_LINE = 0x59
    SIGNATURE = 0x69
    DATA_BIT_OFFSET = 0x6B
    LINKAGE_NAME = 0x6E
    STR_OFFSETS_BASE = 0x72
    CALL_ALL_CALLS = 0x7A
    NORETURN = 135
    ALIGNMENT = 0x88
    DELETED = 0x8A
    DEFAULTED = 0x8B
    MIPS_LINKAGE_NAME = 0x2007  # what came before LINKAGE_NAME
    GNU_VECTOR = 0x2107
    GNU_ALL_CALL_SITES = 0x2117
    GNU_LOCVIEWS = 0x2137


class Operator:
    """The operations of an expression."""

    ADDR = 0x03
    DEREF = 0x06
    CONST1U = 0x08  # The other constants follow, up to CONSTS.
    CONSTS = 0x11
    MINUS = 0x1C
    PLUS = 0x22
    PLUS_UCONST = 0x23
    SHR = 0x25
    LIT0 = 0x30  # This and the next two each begin a series of 32.
    REG0 = 0x50
    BREG0 = 0x70
    REGX = 0x90
    FBREG = 0x91
    BREGX = 0x92
    PIECE = 0x93
    DEREF_SIZE = 0x94
    FORM_TLS_ADDRESS = 0x9B
    CALL_FRAME_CFA = 0x9C
    BIT_PIECE = 0x9D
    IMPLICIT_VALUE = 0x9E
    STACK_VALUE = 0x9F
    ADDRX = 0xA1
    CONSTX = 0xA2
    ENTRY_VALUE = 0xA3
    CONVERT = 0xA8
    GNU_PUSH_TLS_ADDRESS = 0xE0
    GNU_ENTRY_VALUE = 0xF3
    GNU_ADDR_INDEX = 0xFB
    GNU_CONST_INDEX = 0xFC


FUNCTION_TAGS = Tag.SUBPROGRAM, Tag.INLINED_SUBROUTINE
RECORD_TAGS = Tag.STRUCTURE_TYPE, Tag.CLASS_TYPE, Tag.UNION_TYPE
