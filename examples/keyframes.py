"""A video with sound that starts at one image, ends at another, or both.

    python examples/keyframes.py                               # tiny random weights: runs anywhere, makes noise
    python examples/keyframes.py --model MiniMaxAI/MiniMax-H3 --first a.png --last b.png --prompt "..."

Without --size, the video takes the shape of the first image given. The real model needs an 80 GB card.
"""

import common
import convrot_compile
import prompts
import tiny


def main() -> None:
    parser = common.parser(__doc__, "keyframes.mp4")
    parser.add_argument("--first", type=common.image, metavar="IMAGE", help="the video's first frame")
    parser.add_argument("--last", type=common.image, metavar="IMAGE", help="its last frame")
    args = common.parse(parser)
    if args.first is None and args.last is None:
        if not args.tiny:
            parser.error("give --first, --last or both")
        args.first, args.last = tiny.keyframes()
    keyframes = {name: image for name, image in (("image", args.first), ("last_image", args.last)) if image is not None}

    # Each keyframe goes in twice: with the prompt through the text encoder, and as latents through the VAE.
    prompt = prompts.embeddings(args, **keyframes)
    stages = ["before_encode", "vae_encoder", "denoise", "decode"]
    pipe = common.load_pipeline(args.model, stages, workflow="fl2va").to(common.DEVICE)
    pipe.transformer.compile_repeated_blocks(backend="convrot")

    with common.timing(pipe.transformer) as seconds:
        result = pipe(**prompt, **keyframes, **common.request(args), output_type="pt")

    common.write_video(result.videos[0], result.audio[0], result.sampling_rate, args.output)
    print(convrot_compile.report(pipe.transformer))
    print(common.time_per_step(seconds))


if __name__ == "__main__":
    main()
