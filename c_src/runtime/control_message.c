/* The channel's messages. This file needs nothing else of the runtime, so it can be fuzzed alone. */
#include "control.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static unsigned half_at(const unsigned char *bytes)
{
    return bytes[0] | (unsigned)bytes[1] << 8;
}

const char *markpatch_control_parse(const unsigned char *message, size_t size, struct control_request *request)
{
    if (size < CONTROL_HEADER || memcmp(message, CONTROL_MAGIC, 4) != 0)
        return "the request is not a control message";
    if (half_at(message + 4) != CONTROL_VERSION)
        return "the request is in another version of the protocol";
    if (size - CONTROL_HEADER > CONTROL_MAX_BODY)
        return "the request is too long";
    request->command = half_at(message + 6);
    request->size = size - CONTROL_HEADER;
    memcpy(request->body, message + CONTROL_HEADER, request->size);
    request->body[request->size] = '\0';
    return NULL;
}

size_t markpatch_control_encode(const struct control_reply *reply, unsigned char *message)
{
    const unsigned char numbers[] = {CONTROL_VERSION, 0, (unsigned char)reply->status, 0};
    size_t size = strlen(reply->text);

    memcpy(message, CONTROL_MAGIC, 4);
    memcpy(message + 4, numbers, sizeof numbers);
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
