/* Parses and encodes the control channel's messages. It needs nothing else of the runtime, so it can be fuzzed. */
#include "control.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

const char *markpatch_control_parse(const unsigned char *message, size_t size, struct control_request *request)
{
    struct control_header header;

    if (size < CONTROL_HEADER || memcmp(message, CONTROL_MAGIC, 4) != 0)
        return "the request is not a control message";
    memcpy(&header, message, sizeof header);
    if (header.version != CONTROL_VERSION)
        return "the request is in another version of the protocol";
    if (size - CONTROL_HEADER > CONTROL_MAX_BODY)
        return "the request is too long";
    request->command = header.code;
    request->size = size - CONTROL_HEADER;
    memcpy(request->body, message + CONTROL_HEADER, request->size);
    request->body[request->size] = '\0';
    return NULL;
}

size_t markpatch_control_encode(const struct control_reply *reply, unsigned char *message)
{
    struct control_header header = {.version = CONTROL_VERSION, .code = (uint16_t)reply->status};
    size_t size = strlen(reply->text);

    memcpy(header.magic, CONTROL_MAGIC, sizeof header.magic);
    memcpy(message, &header, sizeof header);
    memcpy(message + CONTROL_HEADER, reply->text, size);
    return CONTROL_HEADER + size;
}

void markpatch_control_fail(struct control_reply *reply, const char *format, ...)
{
    va_list args;

    va_start(args, format);
    vsnprintf(reply->text, sizeof reply->text, format, args);
    va_end(args);
    reply->status = CONTROL_FAILED;
}
