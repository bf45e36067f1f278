package colkey

import "testing"

func TestWhatACollationMayEquateSharesAKey(t *testing.T) {
	groups := [][]string{
		{"cafe", "CAFÉ ", "cafe\u0301", "ｃａｆｅ", "ca\u200bfe"},
		{"straße", "STRASSE", "strase"},
		{"7", "007", "٧"},
		{"キャノン", "キヤノン", "きゃのん"},
		{
			"a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11",
			"{A0EEBC999C0B4EF8BB6D6BB9BD380A11}",
			"\xa0\xee\xbc\x99\x9c\x0b\x4e\xf8\xbb\x6d\x6b\xb9\xbd\x38\x0a\x11",
		},
		{"70"}, {"a-1"}, {"a1"}, {"北京"}, {"上海"},
	}
	taken := map[string]bool{}
	for _, group := range groups {
		key := Of(group[0])
		for _, text := range group {
			if Of(text) != key || taken[key] {
				t.Errorf("%q has the key %q, and %q has %q", text, Of(text), group[0], key)
			}
		}
		taken[key] = true
	}
}

func TestOnlyUnusualSpellingsNeedAFilterKeyOfTheirOwn(t *testing.T) {
	for text, want := range map[string]int{
		"sku-1": 1, "SKU-1": 1, "7": 1, "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11": 1,
		"\xa0\xee\xbc\x99\x9c\x0b\x4e\xf8\xbb\x6d\x6b\xb9\xbd\x38\x0a\x41": 1,
		"Sku-1": 2, "sku-1  ": 3, "ssku-1": 2, "skú-1": 2, "007": 2, "{a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11}": 2,
	} {
		if keys := AppendFilterKeys(nil, text, false); len(keys) != want || keys[0] != FilterKey(text) {
			t.Errorf("%q has the keys %q", text, keys)
		}
	}
}
