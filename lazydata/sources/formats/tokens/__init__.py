"""The token files of other training stacks: Megatron's, datatrove's, nanoGPT's and OLMo's."""
