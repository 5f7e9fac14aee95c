/* The protocol's "fixed newstyle negotiation". The one export has the default name, "". */
#include <string.h>

#include "target/nbd/connection.h"
#include "target/nbd/export.h"

#define OPTION_BYTES_MAX (64 * KIB)
#define PREFERRED_BLOCK_BYTES 4096
#define EXPORT_NAME_PADDING 124

struct option {
    struct nbd_connection *connection;
    uint32_t code;
    const char *data; /* what has not been parsed yet */
    uint32_t bytes;
    bool malformed;
};

struct string {
    const char *text; /* not terminated */
    uint32_t bytes;
};

/* The result is empty, and the option malformed, if it has fewer bytes left. */
static struct string take(struct option *option, uint32_t bytes)
{
    option->malformed |= bytes > option->bytes;

    struct string taken = {option->data, option->malformed ? 0 : bytes};
    option->data += taken.bytes;
    option->bytes -= taken.bytes;
    return taken;
}

static uint32_t take_number(struct option *option, uint32_t bytes)
{
    struct string digits = take(option, bytes);
    uint32_t number = 0;

    for (uint32_t i = 0; i < digits.bytes; i++)
        number = number << 8 | (uint8_t)digits.text[i];
    return number;
}

static struct string take_string(struct option *option)
{
    return take(option, take_number(option, 4));
}

static bool reply(const struct option *option, uint32_t type, const void *data, uint32_t bytes)
{
    struct nbd_option_reply header = {htobe64(NBD_MAGIC_OPTION_REPLY), htobe32(option->code),
                                      htobe32(type), htobe32(bytes)};

    return nbd_send(option->connection, &header, sizeof(header), data, bytes);
}

static bool acknowledge(const struct option *option)
{
    return reply(option, NBD_REP_ACK, NULL, 0);
}

/* A failure to send shows at the next read. */
static void refuse(const struct option *option, uint32_t type, const char *why)
{
    reply(option, type, why, strlen(why));
}

/* Refuses an option that is too short or too long, or that names another export. */
static bool check(const struct option *option, struct string export_name)
{
    if (option->malformed || option->bytes)
        refuse(option, NBD_REP_ERR_INVALID, "the option's length does not match its contents");
    else if (export_name.bytes)
        refuse(option, NBD_REP_ERR_UNKNOWN, "this socket serves one export, with the empty name");
    else
        return true;
    return false;
}

struct size_and_features {
    uint64_t size;
    uint16_t features;
} NBD_WIRE;

static struct size_and_features describe(const struct nbd_connection *connection)
{
    uint16_t features = nbd_export_features(connection->export);

    return (struct size_and_features){
        htobe64(bdev_size(connection->export->options.bdev)),
        htobe16(features | (connection->structured ? NBD_SEND_DF : 0))};
}

/* Sends both kinds of information, whichever the client has asked for. */
static bool give_info(struct option *option)
{
    uint32_t block_size = option->connection->export->options.bdev->block_size;
    struct string name = take_string(option);
    struct {
        uint16_t type;
        struct size_and_features export;
    } NBD_WIRE basics = {htobe16(NBD_INFO_EXPORT), describe(option->connection)};
    struct {
        uint16_t type;
        uint32_t minimum, preferred, maximum;
    } NBD_WIRE sizes = {htobe16(NBD_INFO_BLOCK_SIZE), htobe32(block_size),
                        htobe32(MAX(block_size, PREFERRED_BLOCK_BYTES)),
                        htobe32(NBD_PAYLOAD_BYTES_MAX)};

    take(option, 2 * take_number(option, 2));
    return check(option, name) && reply(option, NBD_REP_INFO, &basics, sizeof(basics)) &&
           reply(option, NBD_REP_INFO, &sizes, sizeof(sizes)) && acknowledge(option);
}

/* Empty for one that the export does not have. */
static const char *context_name(const struct nbd_export *export, enum nbd_context context)
{
    return context == NBD_CONTEXT_ALLOCATION ? "base:allocation"
           : context == NBD_CONTEXT_CHANGED  ? export->changed_context
                                             : "x-ringway:lost";
}

/* In a listing, a query that ends in a colon stands for all names that begin with it. */
static unsigned match_contexts(const struct option *option, struct string query)
{
    bool is_prefix = option->code == NBD_OPT_LIST_META_CONTEXT && query.bytes &&
                     query.text[query.bytes - 1] == ':';
    unsigned found = 0;

    for (unsigned context = 0; context < NBD_CONTEXTS; context++) {
        const char *name = context_name(option->connection->export, context);

        if (query.bytes &&
            (is_prefix ? query.bytes <= strlen(name) : query.bytes == strlen(name)) &&
            memcmp(name, query.text, query.bytes) == 0)
            found |= BIT(context);
    }
    return found;
}

static void give_contexts(struct option *option)
{
    struct nbd_connection *connection = option->connection;
    bool selects = option->code == NBD_OPT_SET_META_CONTEXT;
    struct string export_name = take_string(option);
    uint32_t queries = take_number(option, 4);
    unsigned found = queries || selects ? 0 : BIT(NBD_CONTEXTS) - 1;

    for (; queries && !option->malformed; queries--)
        found |= match_contexts(option, take_string(option));
    if (selects)
        connection->contexts = 0;
    if (selects && !connection->structured) {
        refuse(option, NBD_REP_ERR_INVALID, "block status needs structured replies");
        return;
    }
    if (!check(option, export_name))
        return;
    for (unsigned context = 0; context < NBD_CONTEXTS; context++) {
        const char *name = context_name(connection->export, context);
        struct {
            uint32_t id;
            char name[sizeof(connection->export->changed_context)];
        } answer = {htobe32(selects ? context : 0)};

        memcpy(answer.name, name, strlen(name));
        if (found & BIT(context) && name[0])
            reply(option, NBD_REP_META_CONTEXT, &answer, sizeof(answer.id) + strlen(name));
    }
    if (selects)
        connection->contexts = found;
    acknowledge(option);
}

/* The old way of ending the handshake, which has no way to refuse. */
static bool give_export(const struct option *option, uint32_t client_flags)
{
    static const char padding[EXPORT_NAME_PADDING];
    struct size_and_features export = describe(option->connection);

    if (option->bytes)
        nbd_drop(option->connection, "it names an export, and only the empty name is served");
    return !option->bytes && nbd_send(option->connection, &export, sizeof(export), padding,
                                      client_flags & NBD_NO_ZEROES ? 0 : sizeof(padding));
}

/* For all options but those after which the handshake always ends. True if it ends now. */
static bool answer(struct option *option)
{
    switch (option->code) {
    case NBD_OPT_GO:
    case NBD_OPT_INFO:
        return give_info(option) && option->code == NBD_OPT_GO;
    case NBD_OPT_LIST:
        if (check(option, (struct string){0}) && reply(option, NBD_REP_SERVER, &(uint32_t){0}, 4))
            acknowledge(option);
        break;
    case NBD_OPT_STRUCTURED_REPLY:
        if (check(option, (struct string){0}))
            option->connection->structured = acknowledge(option);
        break;
    case NBD_OPT_LIST_META_CONTEXT:
    case NBD_OPT_SET_META_CONTEXT:
        give_contexts(option);
        break;
    default:
        refuse(option, NBD_REP_ERR_UNSUP, "this option is not supported");
    }
    return false;
}

bool nbd_handshake(struct nbd_connection *connection)
{
    const uint16_t offered = NBD_FIXED_NEWSTYLE | NBD_NO_ZEROES;
    const uint64_t magic[] = {htobe64(NBD_MAGIC_GREETING), htobe64(NBD_MAGIC_OPTION)};
    struct nbd_option_header header;
    char data[OPTION_BYTES_MAX];
    uint32_t flags;

    if (!nbd_send(connection, magic, sizeof(magic), &(uint16_t){htobe16(offered)}, 2) ||
        !nbd_receive(connection, &flags, sizeof(flags)))
        return false;
    if (be32toh(flags) & ~offered) {
        nbd_drop(connection, "it has unknown handshake flags");
        return false;
    }
    while (nbd_receive(connection, &header, sizeof(header))) {
        struct option option = {connection, be32toh(header.option), data, be32toh(header.length)};

        if (be64toh(header.magic) != NBD_MAGIC_OPTION || option.bytes > sizeof(data)) {
            nbd_drop(connection, "it has sent something other than an option of at most 64 KiB");
            break;
        }
        if (!nbd_receive(connection, data, option.bytes))
            break;
        if (option.code == NBD_OPT_ABORT) {
            acknowledge(&option);
            break;
        }
        if (option.code == NBD_OPT_EXPORT_NAME)
            return give_export(&option, be32toh(flags));
        if (answer(&option))
            return true;
    }
    return false;
}
