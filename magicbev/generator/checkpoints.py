def build(c,a,n): return c(**a)
def load_autoencoder(p):
    from diffusers import AutoencoderKL
    return AutoencoderKL.from_pretrained(p,subfolder="vae")
