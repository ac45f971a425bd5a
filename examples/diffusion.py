"""An ordinary diffusers script with an average of the weights. Run with:

torchrun --standalone --nproc-per-node 2 -m shardpass run examples/diffusion.py
"""

import torch
from accelerate import Accelerator
from diffusers import DDPMScheduler, UNet2DModel
from diffusers.training_utils import EMAModel

accelerator = Accelerator(cpu=not torch.accelerator.is_available())
torch.manual_seed(0)
unet = UNet2DModel(
    sample_size=8,
    block_out_channels=(8,),
    down_block_types=("DownBlock2D",),
    up_block_types=("UpBlock2D",),
    layers_per_block=1,
    norm_num_groups=2,
    add_attention=False,
)
noise_levels = DDPMScheduler()
unet, optimizer = accelerator.prepare(unet, torch.optim.AdamW(unet.parameters(), lr=0.01))
# Built after `prepare`, the average is sharded too, and its update sends nothing.
average = EMAModel(unet.parameters(), decay=0.9, foreach=True)

torch.manual_seed(accelerator.process_index)
stripes = torch.tensor([-1.0, 1.0], device=accelerator.device).repeat(8, 3, 8, 4)
for step in range(30):
    noise = torch.randn_like(stripes)
    times = torch.randint(300, 1000, (len(stripes),), device=accelerator.device)
    guess = unet(noise_levels.add_noise(stripes, noise, times), times).sample
    loss = torch.nn.functional.mse_loss(guess, noise)
    accelerator.backward(loss)
    optimizer.step()
    optimizer.zero_grad()
    average.step(unet.parameters())
    accelerator.print(f"step {step}: loss {loss.item():.6f}")

average.copy_to(unet.parameters())  # on every rank, as is the next line
accelerator.unwrap_model(unet).save_pretrained("unet", is_main_process=accelerator.is_main_process)
