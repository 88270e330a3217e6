/* Names a stat whose inode and size have 64 bits, whatever the C library and _FILE_OFFSET_BITS are. Internal. */
#ifndef MARKPATCH_FILE_STATUS_H
#define MARKPATCH_FILE_STATUS_H

#include <sys/stat.h>

#ifdef __GLIBC__
typedef struct stat64 file_status;
#define status_of_path stat64
#define status_of_descriptor fstat64
#else /* musl has only this kind, and since 1.2.4 only under the plain names. */
typedef struct stat file_status;
#define status_of_path stat
#define status_of_descriptor fstat
#endif

#endif
