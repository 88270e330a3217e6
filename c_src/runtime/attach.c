/* The functions of markpatch/runtime.h. */
#include <errno.h>

#include "grace.h"
#include "registry.h"

int mark_attach(const char *name, const char *format, mark_probe *probe, void *data)
{
    int error;

    if (!name || !probe)
        return -EINVAL;
    if (markpatch_in_probe() && markpatch_holds_lock()) /* the hit interrupted the registry */
        return -EDEADLK;
    if (!markpatch_holds_lock() && (error = markpatch_start()) < 0)
        return error;
    return markpatch_attach(name, format, probe, data);
}

int mark_detach(const char *name, mark_probe *probe, void *data)
{
    if (!name || !probe)
        return -EINVAL;
    return markpatch_detach(name, probe, data);
}
