package cli

func (a *app) adminCommands() []*command { return nil }
