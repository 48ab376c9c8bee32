/* Stands in for the kernel's IPMI driver, through LD_PRELOAD, and is built against its header.
 * The device is a FIFO that queues the simulated BMC's responses, so poll() on it is real.
 * MOCK_LIBRARY is the path of a build of hal-mock. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <linux/ipmi.h>
#include <stdarg.h>
#include <stddef.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#define AT(type, field, offset) (offsetof(struct type, field) == (offset))
_Static_assert(IPMICTL_SEND_COMMAND == 0x8028690d && IPMICTL_RECEIVE_MSG == 0xc030690c, "");
_Static_assert(sizeof(struct ipmi_system_interface_addr) == 8 && AT(ipmi_msg, data, 8), "");
_Static_assert(AT(ipmi_req, msgid, 16) && AT(ipmi_req, msg, 24), "");
_Static_assert(AT(ipmi_recv, msgid, 24) && AT(ipmi_recv, msg, 32), "");
_Static_assert(sizeof(struct ipmi_addr) == 40 && IPMI_MAX_MSG_LENGTH == 272, "");

struct queued {
    int type;
    long id;
    int length;
    unsigned char data[IPMI_MAX_MSG_LENGTH];
};

static int refuse(int why) {
    errno = why;
    return -1;
}

static int send_command(int file, const struct ipmi_req *request) {
    const struct ipmi_system_interface_addr *to = (const void *)request->addr;
    if (request->addr_len < sizeof *to || to->addr_type != IPMI_SYSTEM_INTERFACE_ADDR_TYPE ||
        to->channel != IPMI_BMC_CHANNEL || to->lun != 0)
        return refuse(EINVAL);
    if (request->msg.data_len > IPMI_MAX_MSG_LENGTH - 2) return refuse(EMSGSIZE);
    void *library = dlopen(MOCK_LIBRARY, RTLD_NOW);
    int (*bmc)(const void *, size_t, void *) = library ? dlsym(library, "npu_mock_bmc") : NULL;
    if (!bmc) return refuse(ENODEV);

    unsigned char bytes[IPMI_MAX_MSG_LENGTH] = {request->msg.netfn, request->msg.cmd};
    if (request->msg.data_len) memcpy(bytes + 2, request->msg.data, request->msg.data_len);
    /* The caller must pass over the first two. */
    struct queued queue[] = {
        {IPMI_ASYNC_EVENT_RECV_TYPE, request->msgid, 1, {IPMI_UNKNOWN_ERR_COMPLETION_CODE}},
        {IPMI_RESPONSE_RECV_TYPE, request->msgid - 1, 1, {IPMI_UNKNOWN_ERR_COMPLETION_CODE}},
        {IPMI_RESPONSE_RECV_TYPE, request->msgid, 0, {0}},
    };
    queue[2].length = bmc(bytes, request->msg.data_len + 2u, queue[2].data);
    return queue[2].length >= 0 && write(file, queue, sizeof queue) < 0 ? -1 : 0;
}

static int receive(int file, struct ipmi_recv *into) {
    const struct ipmi_system_interface_addr from = {IPMI_SYSTEM_INTERFACE_ADDR_TYPE,
                                                    IPMI_BMC_CHANNEL, 0};
    struct queued next;
    int waiting = 0;
    if (syscall(SYS_ioctl, file, FIONREAD, &waiting) < 0 || !waiting) return refuse(EAGAIN);
    if (read(file, &next, sizeof next) != sizeof next) return refuse(EIO);
    if (into->addr_len < sizeof from) return refuse(EINVAL);
    if (into->msg.data_len < next.length) return refuse(EMSGSIZE);
    memcpy(into->addr, &from, into->addr_len = sizeof from);
    memcpy(into->msg.data, next.data, into->msg.data_len = next.length);
    into->recv_type = next.type;
    into->msgid = next.id;
    return 0;
}

int ioctl(int file, unsigned long operation, ...) {
    va_list rest;
    va_start(rest, operation);
    void *argument = va_arg(rest, void *);
    va_end(rest);
    if (operation == IPMICTL_SEND_COMMAND) return send_command(file, argument);
    if (operation == IPMICTL_RECEIVE_MSG) return receive(file, argument);
    return syscall(SYS_ioctl, file, operation, argument);
}
