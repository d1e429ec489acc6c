"""What diffusers, PEFT, accelerate, diffsynth and ComfyUI each need from us."""
