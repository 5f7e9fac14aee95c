/*
 * Sectors go through libgcrypt's XTS. It is chosen over OpenSSL 3.0 because it uses VAES, and takes
 * a new IV almost for free, which a request of 512-byte sectors needs many times.
 */
#include <sys/prctl.h>

#include "base/iov.h"
#include "bdev/layers/luks/internal.h"

/* plain64 counts in these, also where sectors are larger. */
#define IV_UNIT 512
/* The library locks this much in memory, and takes ordinary pages when that is used up. */
#define SECURE_POOL_BYTES (2 * MIB)

static void prepare_for_secrets(void)
{
    /* Round keys are also in registers and on stacks, so no choice of pages to dump would do. */
    ASSERT(prctl(PR_SET_DUMPABLE, 0) == 0);
    ASSERT(gcry_check_version(NULL));
    gcry_control(GCRYCTL_DISABLE_SECMEM_WARN);
    gcry_control(GCRYCTL_DISABLE_PRIV_DROP);
    gcry_control(GCRYCTL_AUTO_EXPAND_SECMEM, (unsigned)SECURE_POOL_BYTES);
    gcry_control(GCRYCTL_INIT_SECMEM, (unsigned)SECURE_POOL_BYTES);
    gcry_control(GCRYCTL_INITIALIZATION_FINISHED);
}

void *luks_secret_alloc(size_t bytes)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;

    pthread_once(&once, prepare_for_secrets);
    return gcry_xcalloc_secure(1, bytes);
}

void luks_secret_free(void *secret)
{
    gcry_free(secret);
}

int luks_ciphers_open(struct luks *luks, const struct luks_key *key, struct error *error)
{
    int algorithm = key->length == LUKS_KEY_BYTES_MAX ? GCRY_CIPHER_AES256 : GCRY_CIPHER_AES128;

    for (unsigned i = 0; i < reactor_count; i++) {
        gcry_error_t failure =
            gcry_cipher_open(&luks->ciphers[i], algorithm, GCRY_CIPHER_MODE_XTS, GCRY_CIPHER_SECURE)
                ?: gcry_cipher_setkey(luks->ciphers[i], key->bytes, key->length);

        if (failure)
            return fail(error, -EIO, "cannot set up AES-XTS with a key of %u bits for '%s': %s",
                        8 * key->length, bdev_title(luks->bdev.base), gcry_strerror(failure));
    }
    return 0;
}

void luks_ciphers_close(struct luks *luks)
{
    for (unsigned i = 0; i < reactor_count; i++)
        gcry_cipher_close(luks->ciphers[i]);
}

static gcry_cipher_hd_t cipher_at(struct luks *luks, uint64_t offset)
{
    gcry_cipher_hd_t cipher = luks->ciphers[reactor_self->index];
    const uint64_t iv[2] = {luks->geometry.first_iv + offset / IV_UNIT};

    ASSERT(gcry_cipher_setiv(cipher, iv, sizeof(iv)) == 0);
    return cipher;
}

void luks_encrypt(struct luks *luks, uint64_t offset, char *ciphertext, const struct iovec *iov,
                  size_t bytes)
{
    size_t sector = luks->geometry.sector_bytes, skip = 0;

    for (size_t done = 0; done < bytes; done += sector, skip += sector) {
        while (skip >= iov->iov_len)
            skip -= iov++->iov_len;

        const char *plaintext = (const char *)iov->iov_base + skip;
        if (unlikely(iov->iov_len - skip < sector)) {
            iov_gather(ciphertext + done, iov, UINT32_MAX, skip, sector);
            plaintext = ciphertext + done;
        }
        ASSERT(gcry_cipher_encrypt(cipher_at(luks, offset + done), ciphertext + done, sector,
                                   plaintext, sector) == 0);
    }
}

/* The library keeps tweaks in its output meanwhile, so that must not be a guest's memory. */
void luks_decrypt(struct luks *luks, uint64_t offset, char *ciphertext, const struct iovec *iov,
                  unsigned iov_count, size_t bytes)
{
    size_t sector = luks->geometry.sector_bytes;

    for (size_t done = 0; done < bytes; done += sector)
        ASSERT(gcry_cipher_decrypt(cipher_at(luks, offset + done), ciphertext + done, sector, NULL,
                                   0) == 0);
    iov_scatter(iov, iov_count, 0, ciphertext, bytes);
}
