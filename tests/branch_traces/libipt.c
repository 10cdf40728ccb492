/*
 * Intel's libipt as a command, to compare with.
 *   encode                      packets, one a line as a name and two numbers, to bytes
 *   packets TRACE               the offset and size of each packet
 *   flow|blocks TRACE MODEL [FILE OFFSET SIZE ADDRESS]...
 * `flow` prints each instruction, event and error; `blocks` only counts instructions, and says how long that took.
 */
#include <intel-pt.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

static struct pt_config config;

static int must(int status)
{
    if (status < 0) {
        fprintf(stderr, "libipt: %s\n", pt_errstr(pt_errcode(status)));
        exit(1);
    }
    return status;
}

static struct pt_packet packet_of(const char *name, uint64_t a, uint64_t b)
{
#define PACKET(text, kind, ...) \
    if (!strcmp(name, text))    \
    return (struct pt_packet){.type = ppt_##kind, __VA_ARGS__}
    PACKET("pad", pad);
    PACKET("psb", psb);
    PACKET("psbend", psbend);
    PACKET("ovf", ovf);
    PACKET("stop", stop);
    PACKET("tnt8", tnt_8, .payload.tnt = {b, a});
    PACKET("tnt64", tnt_64, .payload.tnt = {b, a});
    PACKET("tip", tip, .payload.ip = {b, a});
    PACKET("pge", tip_pge, .payload.ip = {b, a});
    PACKET("pgd", tip_pgd, .payload.ip = {b, a});
    PACKET("fup", fup, .payload.ip = {b, a});
    PACKET("mode", mode, .payload.mode = {pt_mol_exec, .bits.exec = {a == 64, a == 32}});
    PACKET("tsx", mode, .payload.mode = {pt_mol_tsx, .bits.tsx = {a, b}});
    PACKET("pip", pip, .payload.pip = {a, b});
    PACKET("vmcs", vmcs, .payload.vmcs = {a});
    PACKET("tsc", tsc, .payload.tsc = {a});
    PACKET("tma", tma, .payload.tma = {a, b});
    PACKET("mtc", mtc, .payload.mtc = {a});
    PACKET("cyc", cyc, .payload.cyc = {a});
    PACKET("cbr", cbr, .payload.cbr = {a});
    PACKET("mnt", mnt, .payload.mnt = {a});
    PACKET("exstop", exstop, .payload.exstop = {a});
    PACKET("mwait", mwait, .payload.mwait = {a, b});
    PACKET("pwre", pwre, .payload.pwre = {a, b});
    PACKET("pwrx", pwrx, .payload.pwrx = {a, b, .interrupt = 1});
    PACKET("ptw", ptw, .payload.ptw = {a, a >> 32 != 0, b});
    return (struct pt_packet){.type = ppt_invalid};
}

static void encode(void)
{
    uint8_t bytes[32];
    char name[16];
    uint64_t a, b;
    config.begin = bytes;
    config.end = bytes + sizeof bytes;
    struct pt_encoder *encoder = pt_alloc_encoder(&config);
    while (scanf("%15s %" SCNx64 " %" SCNx64, name, &a, &b) == 3) {
        struct pt_packet packet = packet_of(name, a, b);
        if (!strcmp(name, "byte")) {
            putchar(a);
            continue;
        }
        must(pt_enc_sync_set(encoder, 0));
        fwrite(bytes, 1, must(pt_enc_next(encoder, &packet)), stdout);
    }
}

static void packets(void)
{
    struct pt_packet_decoder *decoder = pt_pkt_alloc_decoder(&config);
    struct pt_packet packet;
    uint64_t offset;
    must(pt_pkt_sync_forward(decoder));
    while (pt_pkt_get_offset(decoder, &offset) >= 0 && pt_pkt_next(decoder, &packet, sizeof packet) >= 0)
        printf("%" PRIx64 "\n", offset);
}

static void print_event(const struct pt_event *event)
{
    if (event->status_update)
        return;
    else if (event->type == ptev_enabled)
        puts("enabled");
    else if (event->type == ptev_disabled)
        puts("disabled");
    else if (event->type == ptev_async_disabled)
        puts("suspended");
    else if (event->type == ptev_async_branch)
        printf("interrupt to %#" PRIx64 "\n", event->variant.async_branch.to);
    else if (event->type == ptev_overflow)
        puts("overflow");
    else if (event->type == ptev_tsx)
        printf("transaction %s\n",
               event->variant.tsx.aborted ? "aborts" : event->variant.tsx.speculative ? "begins" : "commits");
    else if (event->type == ptev_ptwrite)
        printf("ptwrite %#" PRIx64 "\n", event->variant.ptwrite.payload);
}

static void flow(struct pt_image *image)
{
    struct pt_insn_decoder *decoder = pt_insn_alloc_decoder(&config);
    must(pt_insn_set_image(decoder, image));
    for (int status; (status = pt_insn_sync_forward(decoder)) != -pte_eos;) {
        while (status >= 0) {
            struct pt_event event;
            struct pt_insn insn = {0};
            if (status & pts_event_pending) {
                if ((status = pt_insn_event(decoder, &event, sizeof event)) >= 0)
                    print_event(&event);
                if (status >= 0 && event.type == ptev_async_branch && event.has_tsc)
                    printf("time %" PRIu64 "\n", event.tsc);
            } else if (status & pts_eos) {
                return;
            } else if (status = pt_insn_next(decoder, &insn, sizeof insn), insn.iclass != ptic_error) {
                printf("%#" PRIx64 "%s\n", insn.ip, insn.speculative ? "?" : "");
            }
        }
        if (status == -pte_eos)
            return;
        printf("error: %s\n", pt_errstr(pt_errcode(status)));
    }
}

static void blocks(struct pt_image *image)
{
    struct timespec start, end;
    uint64_t count = 0;
    clock_gettime(CLOCK_MONOTONIC, &start);
    struct pt_block_decoder *decoder = pt_blk_alloc_decoder(&config);
    must(pt_blk_set_image(decoder, image));
    for (int status = must(pt_blk_sync_forward(decoder)); status != -pte_eos; must(status == -pte_eos ? 0 : status)) {
        struct pt_event event;
        struct pt_block block;
        if (status & pts_event_pending) {
            status = pt_blk_event(decoder, &event, sizeof event);
        } else {
            block.ninsn = 0;
            status = pt_blk_next(decoder, &block, sizeof block);
            count += block.ninsn;
        }
    }
    clock_gettime(CLOCK_MONOTONIC, &end);
    printf("%" PRIu64 " %f\n", count, end.tv_sec - start.tv_sec + (end.tv_nsec - start.tv_nsec) / 1e9);
}

int main(int count, char **args)
{
    pt_config_init(&config);
    if (!strcmp(args[1], "encode"))
        return encode(), 0;

    FILE *trace = fopen(args[2], "rb");
    fseek(trace, 0, SEEK_END);
    size_t size = ftell(trace);
    rewind(trace);
    config.begin = malloc(size);
    config.end = config.begin + fread(config.begin, 1, size, trace);
    if (!strcmp(args[1], "packets"))
        return packets(), 0;

    config.cpu = (struct pt_cpu){pcv_intel, 6, atoi(args[3])};
    pt_cpu_errata(&config.errata, &config.cpu);
    /* The clocks of the tests' machine. */
    config.cpuid_0x15_eax = 2;
    config.cpuid_0x15_ebx = 100;
    config.mtc_freq = 3;
    config.nom_freq = 12;

    /* The block decoder keeps what it has learnt only for sections that are in a cache. */
    struct pt_image_section_cache *cache = pt_iscache_alloc(NULL);
    struct pt_image *image = pt_image_alloc(NULL);
    must(pt_iscache_set_limit(cache, UINT64_MAX));
    for (char **arg = args + 4; arg < args + count; arg += 4) {
        uint64_t offset = strtoull(arg[1], NULL, 0), length = strtoull(arg[2], NULL, 0);
        uint64_t addr = strtoull(arg[3], NULL, 0);
        must(pt_image_add_cached(image, cache, must(pt_iscache_add_file(cache, arg[0], offset, length, addr)), NULL));
    }
    (!strcmp(args[1], "flow") ? flow : blocks)(image);
}
