from acp_bridge._cli import main

if __name__ == "__main__":
    main()
