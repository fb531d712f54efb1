"""`python -m ssm_megatron`, which is also what torchrun starts."""

if __name__ == "__main__":
    from ssm_megatron_launch.cli import main

    main()
