from feddl_torch.cli import main

main()
