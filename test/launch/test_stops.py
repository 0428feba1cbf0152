def test_an_unstreamed_answer_keeps_no_part_of_a_stop_wherever_that_begins(pair):
    """SGLang sends such an answer on after every 50 tokens."""
    fields = {"return_logprob": True, "return_text_in_logprobs": True}
    params = {"ignore_eos": True, "temperature": 1, "sampling_seed": 1}
    params["custom_params"] = {"spectre": False}  # so that no block passes over the 50th
    for server in pair:
        entries = server.generate("Hi", 52, fields, **params)["meta_info"]["output_token_logprobs"]
        stop, before = entries[49][2] + entries[50][2], server.generate("Hi", 49, **params)["text"]
        assert server.generate("Hi", 52, stop=stop, **params)["text"] == before
